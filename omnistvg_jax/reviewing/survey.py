"""Finds the events of a folder, one video at a time, and keeps a journal from which to resume."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tqdm

from omnistvg_jax.core import progress
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats.grounding import FrameOccurrence, Tube
from omnistvg_jax.formats.search_index import SearchIndex
from omnistvg_jax.inference.indexing import Indexer
from omnistvg_jax.inference.library import Library
from omnistvg_jax.language import parser
from omnistvg_jax.media import stillness
from omnistvg_jax.media.video import Video
from omnistvg_jax.reviewing import events, stretches
from omnistvg_jax.reviewing.checking import Finding, StretchChecker
from omnistvg_jax.reviewing.events import FrameEvent
from omnistvg_jax.reviewing.stretches import Stretch

FORMAT_VERSION = 1  # Of the journal's stretches and findings.
_BAR_FORMAT = "{l_bar}{bar}| {elapsed} so far, {remaining} left"
_log = logging.getLogger(__name__)


class Options(NamedTuple):
    sentences: Sequence[str]
    threshold: float
    thorough: bool
    margin: float


class Surveyed(NamedTuple):
    """A video with its events, or with the reason why it was not checked."""

    name: str  # Its path within the folder.
    fault: str = ""
    video: Video | None = None
    events: Sequence[FrameEvent] = ()
    journal: Journal | None = None


class Survey:
    def __init__(self, library: Library, options: Options) -> None:
        self._library, self._options = library, options
        folders = library._folder, library._index_folder
        self.indexer = Indexer(*folders, library._fps, library._scorer, in_memory=False)
        # The journals lie in the index, which deletes those of videos that are gone.
        self._journals = SearchIndex(*folders[::-1], ["review", FORMAT_VERSION, library._fps])
        self._engine = library._engine.identity(), library._scorer.identity()

    def run(self) -> Iterator[Surveyed]:
        """Yields every video of the folder, by name."""
        readable = self.indexer.update()
        faults = self.indexer.left_out | {
            n: r for n in readable if (r := self._library._refusal(n))
        }
        plans: dict[str, list[tuple[Stretch, int]]] = {}
        names = [name for name in readable if name not in faults]
        for name in progress.bar(names, "Finding movement", unit="video", leave=False):
            with _recording_faults(name, faults):
                plans[name] = self._plan(name)
        total = sum(self._cost_left(name, plan) for name, plan in plans.items())
        options = {"total": total, "bar_format": _BAR_FORMAT, "smoothing": 0, "disable": not total}
        with progress.bar(None, "Checking", **options) as bar:
            for name in sorted({*plans, *faults}):
                with _recording_faults(name, faults), _only_progress_of(bar):
                    surveyed = None if name in faults else self._check(name, plans[name], bar)
                yield Surveyed(name, faults[name]) if name in faults or not surveyed else surveyed

    def _journal(self, name: str) -> Journal:
        return self._journals.journal_for(self.indexer.key_of(name))

    def _work(self, stretch: Stretch, sentence: str) -> object:
        return [self._engine, self._options.threshold, self._options.thorough, stretch, sentence]

    def _plan(self, name: str) -> list[tuple[Stretch, int]]:
        """Returns the video's stretches, each with its cost."""
        journal = self._journal(name)
        if (rows := journal.get("stretches")) is None:
            entry, video = self.indexer.whole_entry(name), Video.open(self._library._folder / name)
            middles = ((entry.frames[:-1] + entry.frames[1:]) // 2).clip(max=video.num_frames - 1)
            thumbnails = video.frames(middles.tolist(), stillness.SIZE)
            shown = progress.bar(thumbnails, "Reading", total=len(middles), leave=False)
            found = stretches.divide(stillness.still_runs(shown), entry.seconds)
            journal.add("stretches", rows := [[*one, one.cost(entry.seconds)] for one in found])
        return [(Stretch(*fields), cost) for *fields, cost in rows]

    def _cost_left(self, name: str, plan: list[tuple[Stretch, int]]) -> int:
        journal, sentences = self._journal(name), self._options.sentences
        works = ((self._work(stretch, text), cost) for stretch, cost in plan for text in sentences)
        return sum(cost for work, cost in works if journal.get(work) is None)

    def _check(self, name: str, plan: list[tuple[Stretch, int]], bar: tqdm.tqdm) -> Surveyed:
        journal, options = self._journal(name), self._options
        video = Video.open(self._library._folder.absolute() / name)

        @functools.cache
        def checker() -> StretchChecker:
            entry = self.indexer.whole_entry(name)
            if entry.frames[-1] > video.num_frames:
                raise UserError(f"{video.path} has more frames than its timestamps say. Remux it.")
            return StretchChecker(self._library, video, entry, options.threshold, options.thorough)

        findings: dict[str, list[Finding]] = {sentence: [] for sentence in options.sentences}
        for stretch, cost in plan:
            for sentence, found in findings.items():
                if (stored := journal.get(work := self._work(stretch, sentence))) is None:
                    stored = list(map(_to_json, checker().check(stretch, sentence)))
                    journal.add(work, stored)
                    bar.update(cost)
                found += map(_from_json, stored)
        joined = []
        for sentence, found in findings.items():
            every = events.join(video, sentence, found, options.margin)
            which = parser.parse_sentence(sentence, verified=True).which_time
            joined += {"first": every[:1], "last": every[-1:]}.get(which, every)
        return Surveyed(name, "", video, sorted(joined, key=lambda e: e.frames.start), journal)


@contextlib.contextmanager
def _recording_faults(name: str, faults: dict[str, str]) -> Iterator[None]:
    """One video that cannot be read must not end a night's work."""
    try:
        yield
    except UserError as error:
        _log.warning("Skipped: %s", error)
        faults[name] = str(error)


@contextlib.contextmanager
def _only_progress_of(bar: tqdm.tqdm) -> Iterator[None]:
    """Hides the engine's own bars. Their steps still let the app cancel the work."""
    token = progress.observer.set(lambda *_: bar.update(0))
    try:
        yield
    finally:
        progress.observer.reset(token)


def _to_json(finding: Finding) -> dict[str, Any]:
    one, ranges = finding.occurrence, (finding.examined, finding.frames)
    tubes = [
        [int(t.position_id), int(t.start), t.boxes_xyxy.tolist(), t.phrase, float(t.score or 0)]
        for t in one.tubes
    ]
    return {
        "occurrence": [int(one.start), int(one.end), float(one.score), one.doubt],
        "tubes": tubes,
        "ranges": [[frames.start, frames.stop] for frames in ranges],
        "is_still": finding.is_still,
    }


def _from_json(stored: dict[str, Any]) -> Finding:
    start, end, score, doubt = stored["occurrence"]
    tubes = tuple(
        Tube(position, first, np.array(xyxy), None, phrase, tube_score)
        for position, first, xyxy, phrase, tube_score in stored["tubes"]
    )
    examined, frames = (range(*ends) for ends in stored["ranges"])
    occurrence = FrameOccurrence(start, end, score, tubes, doubt=doubt)
    return Finding(occurrence, examined, frames, stored["is_still"])
