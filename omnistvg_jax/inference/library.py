"""The Python interface to a folder of videos."""

import dataclasses
import functools
import heapq
import itertools
import logging
import os
import pathlib
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image
from scipy.special import expit

from omnistvg_jax.core import limits, outputs, progress
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import Fraction, validate
from omnistvg_jax.formats import search_index
from omnistvg_jax.formats.box_table import BoxRow
from omnistvg_jax.formats.grounding import FrameOccurrence
from omnistvg_jax.formats.search_index import IndexEntry
from omnistvg_jax.inference import exports, feature_cache
from omnistvg_jax.inference.grounder import DEFAULT_FPS, Grounder
from omnistvg_jax.inference.indexing import Indexer
from omnistvg_jax.inference.result import Result
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import parser, phrases
from omnistvg_jax.media import cutting
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.masks.tracker import MaskTracker
from omnistvg_jax.models.zero_shot import checks, spans
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.pretrained import detector as detectors
from omnistvg_jax.pretrained import scorer as scorers
from omnistvg_jax.pretrained import verifier as verifiers

_log = logging.getLogger(__name__)
_MAX_SECONDS_FROM_PEAK = 30  # How far a moment may extend on each side of its best frame.
_CHECKED_SECONDS = 2.0  # The time on each side of that frame in which a moment is checked.
_PATIENCE = 3  # The search ends when this many candidates in a row have failed their check.


@dataclasses.dataclass(frozen=True, eq=False)
class Hit:
    """A moment of one video. Frames count from 0, and the end is excluded."""

    video: pathlib.Path
    start_seconds: float
    end_seconds: float
    start_frame: int
    end_frame: int
    # The chance that the sentence is true of it. With no verifier, this only ranks the moments.
    score: float
    result: Result | None = None  # The objects in it, if tubes were requested.
    unsure: str = ""  # The part of the sentence that is in doubt, or empty if there is none.

    def save_clip(self, path: str | os.PathLike[str], *, margin: float = cutting.MARGIN) -> None:
        """Cuts the moment and `margin` seconds on each side from the original, with its sound."""
        outputs.check([target := pathlib.Path(path).expanduser()], [self.video])
        video = Video.open(self.video)
        frames = video.frames_between(self.start_seconds, self.end_seconds)
        cutting.write(target, video, cutting.with_margin(video, frames, margin))


class Library:
    """Finds the moments that fit a sentence, in all the videos under a folder."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        index: str | os.PathLike[str] | None = None,
        fps: float = 1.0,
        scorer: str | os.PathLike[str] | None = None,
        detector: str | os.PathLike[str] = detectors.DEFAULT,
        segmenter: str | os.PathLike[str] | None = None,
        mask_size: int | None = None,
        verifier: str | os.PathLike[str] | None = None,
    ) -> None:
        """Nothing is loaded or indexed before the first search. Bad input is a `ValueError`.

        Args:
            folder: the videos. Subfolders are searched too, and nothing is written there.
            index: the folder in which to store the index. By default it is in the user's cache.
            fps: the frames that are indexed each second.
            scorer: the SigLIP 2, as a Hugging Face name or a folder.
            detector: the OWL-ViT that finds tubes, as a Hugging Face name or a folder.
            segmenter: the SAM 2.1 that makes masks, as a Hugging Face name or a folder.
            mask_size: the side, in pixels, of the square in which that model sees a frame.
            verifier: the SmolVLM2 that checks the moments, as a name or a folder, or "none".
        """
        self._folder, self._fps = pathlib.Path(folder).expanduser(), fps
        if not self._folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        limits.check_rate("fps", fps)
        index_folder = None if index is None else pathlib.Path(index).expanduser()
        self._index_folder = search_index.locate(self._folder, index_folder)
        self._engine_fps = max(fps, DEFAULT_FPS)
        self._scorer_name = os.fspath(scorer or scorers.DEFAULT)
        self._detector_name = os.fspath(detector)
        self._verifier_name = None if verifier is None else os.fspath(verifier)
        self._tracker = MaskTracker.named(segmenter, mask_size)

    def search(
        self,
        sentence: str,
        top: int = 10,
        *,
        tubes: bool = False,
        masks: bool = False,
        threshold: float | None = None,
    ) -> list[Hit]:
        """Indexes any new videos, and returns the best moments first. No two overlap.

        The list is empty if no moment's chance reaches `threshold`. With `tubes`, the sentence's
        objects are then grounded in the moments. `masks` does that too, and gives them masks.
        """
        phrases.check_sentence(sentence)
        if not isinstance(top, int | np.integer) or not 1 <= top <= limits.HITS:
            raise UserError(f"top must be a whole number from 1 to {limits.HITS:,}, not {top!r}.")
        if threshold is not None:
            validate("threshold", threshold, Fraction)
        parsed = parser.parse_sentence(sentence, verified=True)
        if self._verifier:
            phrases.check_language(sentence)
        if tubes or masks or (self._verifier and (parsed.mentions or parsed.denies_subject)):
            self._engine.check_sentence(sentence, DecodeOptions())
        # The scorer reads neither negation nor a question's words, so the check is left with them.
        text = parsed.event if self._verifier else phrases.strip_brackets(sentence)
        candidates = self._candidates(" ".join(text.split()), top * _PATIENCE)
        if self._verifier:
            least = THRESHOLDS.least_chance if threshold is None else threshold
            checked = (self._checked(hit, peak, sentence, least) for hit, peak in candidates)
            hits = sorted(_until_they_fail(checked, top), key=lambda hit: -hit.score)
        else:
            best = itertools.islice(candidates, top)
            hits = [hit for hit, _ in best if hit.score >= (threshold or 0)]
        if tubes or masks:
            return [self._with_tubes(hit, sentence, masks, threshold) for hit in hits]
        return hits

    def _candidates(self, text: str, num_videos: int) -> Iterator[tuple[Hit, float]]:
        """Yields the moments by the logit of their best frame, each with the time of that frame."""
        entries = self._entries()
        logits = {name: self._scorer.logits(e.features, text) for name, e in entries.items()}
        names = heapq.nlargest(num_videos, logits, key=lambda name: logits[name].max())
        per_video = (self._hits(name, entries[name], logits[name]) for name in names)
        return heapq.merge(*per_video, key=lambda pair: -pair[0].score)

    def _checked(self, hit: Hit, peak: float, sentence: str, least: float) -> Hit | None:
        """Grounds the sentence around a moment's best frame, and returns it with its chance."""
        assert self._verifier
        parsed = parser.parse_sentence(sentence, verified=True)
        reach = _MAX_SECONDS_FROM_PEAK / 2 if parsed.order else _CHECKED_SECONDS
        try:
            if parsed.mentions:
                runner = Runner(self._engine, DecodeOptions(threshold=least))
                _, found = runner.on_video(
                    hit.video, sentence, (max(peak - reach, 0), peak + reach)
                )
                inside = (one for one in found.occurrences if _mostly_overlap(hit, one))
                chance, doubt = next(((one.score, one.doubt) for one in inside), (-1.0, ""))
            else:
                video = Video.open(hit.video)
                [image] = map(
                    Image.fromarray, video.frames(video.frame_at(np.array([peak])).tolist())
                )
                chance = float(expit(checks.scene(self._verifier, image, parsed.event).logit))
                doubt = parsed.event if chance < THRESHOLDS.sure_chance else ""
        except UserError as error:
            _log.warning("A moment could not be checked, and is listed as unsure: %s", error)
            chance, doubt = least, sentence
        return dataclasses.replace(hit, score=chance, unsure=doubt) if chance >= least else None

    def _entries(self) -> dict[str, IndexEntry]:
        return self._indexer.update()

    def _refusal(self, name: str) -> str:
        """Returns why a video of the folder must not be shown, if it must not."""
        return ""

    @functools.cached_property
    def _scorer(self) -> scorers.Scorer:
        return feature_cache.attach(scorers.Scorer(self._scorer_name))

    @functools.cached_property
    def _verifier(self) -> verifiers.Verifier | None:
        return feature_cache.attach(verifiers.load(self._verifier_name))

    @functools.cached_property
    def _indexer(self) -> Indexer:
        return Indexer(self._folder, self._index_folder, self._fps, self._scorer)

    @functools.cached_property
    def _engine(self) -> ZeroShot:
        detector = feature_cache.attach(detectors.Detector(self._detector_name))
        return ZeroShot(self._engine_fps, detector, self._scorer, self._verifier)

    def _hits(
        self, name: str, entry: IndexEntry, logits: np.ndarray
    ) -> Iterator[tuple[Hit, float]]:
        for timesteps, peak in spans.peak_spans(logits, round(_MAX_SECONDS_FROM_PEAK * self._fps)):
            ends = [timesteps.start, timesteps.stop]
            (start, end), (first, stop) = entry.seconds[ends].tolist(), entry.frames[ends].tolist()
            best = timesteps[logits[timesteps].argmax()]
            hit = Hit(self._folder / name, start, end, first, stop, float(expit(peak)))
            yield hit, float(entry.seconds[best : best + 2].mean())

    def _with_tubes(self, hit: Hit, sentence: str, masks: bool, threshold: float | None) -> Hit:
        start, end = hit.start_seconds, hit.end_seconds
        try:
            result = Grounder(Runner(self._engine), self._tracker).ground(
                hit.video, sentence, start=start, end=end, masks=masks, threshold=threshold
            )
        except UserError as error:
            _log.warning("No tubes for a hit: %s", error)
            return hit
        return dataclasses.replace(hit, result=result)


def _mostly_overlap(hit: Hit, found: FrameOccurrence) -> bool:
    frames = range(hit.start_frame, hit.end_frame), range(found.start, found.end)
    return 2 * len(spans.overlap(*frames)) >= min(map(len, frames))


def _until_they_fail(checked: Iterable[Hit | None], top: int) -> list[Hit]:
    hits: list[Hit] = []
    failures = 0
    for hit in progress.without_bar(checked, "Checking moments"):
        hits, failures = ([*hits, hit], 0) if hit else (hits, failures + 1)
        if hit:  # Each check takes seconds, so this tells the user before the search has ended.
            _log.info("Found at %.1f s of %s.", hit.start_seconds, hit.video)
        if len(hits) == top or failures == _PATIENCE:
            break
    return hits


def clip_name(hit: Hit, rank: int, digits: int = 1) -> str:
    """Returns the name of a hit's clip, without an extension."""
    return f"{rank:0{digits}}_{hit.video.stem[:50]}_{hit.start_seconds:.1f}s"


def hit_rows(hits: list[Hit], sentence: str) -> Iterator[BoxRow]:
    """Yields the CSV rows of a search: one for each box, or for each hit that has no boxes."""
    next_id = 1
    for rank, hit in enumerate(hits, 1):
        name, start, result = str(hit.video), hit.start_seconds, hit.result
        if result and result.objects:
            rows = exports.csv_rows(name, result._video, result._prediction, next_id)
            yield from (row._replace(occurrence=rank) for row in rows)
            next_id += len(result._prediction.all_tubes)
        else:
            moment = sentence, hit.score, start, hit.end_seconds
            yield BoxRow(name, start, hit.start_frame, *moment, occurrence=rank)
