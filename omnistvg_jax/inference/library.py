"""The Python interface to a folder of videos."""

import dataclasses
import functools
import heapq
import itertools
import logging
import os
import pathlib
from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from omnistvg_jax.core import limits, outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import search_index
from omnistvg_jax.formats.box_table import BoxRow
from omnistvg_jax.formats.search_index import IndexEntry
from omnistvg_jax.inference import exports
from omnistvg_jax.inference.grounder import DEFAULT_FPS, Grounder
from omnistvg_jax.inference.indexing import Indexer
from omnistvg_jax.inference.result import Result
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases
from omnistvg_jax.media import cutting
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.masks.tracker import MaskTracker
from omnistvg_jax.models.zero_shot import spans
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.pretrained import detector as detectors
from omnistvg_jax.pretrained import scorer as scorers

_log = logging.getLogger(__name__)
_MAX_SECONDS_FROM_PEAK = 30  # How far a moment may extend on each side of its best frame.


@dataclasses.dataclass(frozen=True, eq=False)
class Hit:
    """A moment of one video. Frames count from 0, and the end is excluded."""

    video: pathlib.Path
    start_seconds: float
    end_seconds: float
    start_frame: int
    end_frame: int
    score: float  # How well its best frame fits the sentence, from 0 to 1.
    result: Result | None = None  # The objects in it, if tubes were requested.

    def save_clip(self, path: str | os.PathLike[str]) -> None:
        """Cuts the moment from the original, with its sound, as an mp4."""
        outputs.check([target := pathlib.Path(path).expanduser()], [self.video])
        video = Video.open(self.video)
        cutting.write(target, video, video.frames_between(self.start_seconds, self.end_seconds))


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
        """
        self._folder, self._fps = pathlib.Path(folder).expanduser(), fps
        if not self._folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        limits.check_rate("fps", fps)
        index_folder = None if index is None else pathlib.Path(index).expanduser()
        self._index_folder = search_index.locate(self._folder, index_folder)
        self._scorer_name = os.fspath(scorer or scorers.DEFAULT)
        self._detector_name = os.fspath(detector)
        self._tracker = MaskTracker.named(segmenter, mask_size)

    def search(
        self, sentence: str, top: int = 10, *, tubes: bool = False, masks: bool = False
    ) -> list[Hit]:
        """Indexes any new videos, and returns the best moments first. No two overlap.

        With `tubes`, the sentence's objects are then grounded in those moments. `masks`
        does that too, and gives them masks.
        """
        phrases.check_sentence(sentence)
        if not isinstance(top, int | np.integer) or not 1 <= top <= limits.HITS:
            raise UserError(f"top must be a whole number from 1 to {limits.HITS:,}, not {top!r}.")
        if tubes := tubes or masks:
            self._engine.check_sentence(sentence, DecodeOptions())
        entries, text = self._entries(), " ".join(phrases.strip_brackets(sentence).split())
        logits = {
            name: self._scorer.logits(entry.features, text) for name, entry in entries.items()
        }
        # A video's best moment scores as its best frame does, so only these videos can rank.
        names = heapq.nlargest(top, logits, key=lambda name: logits[name].max())
        per_video = (self._hits(name, entries[name], logits[name]) for name in names)
        hits = itertools.islice(heapq.merge(*per_video, key=lambda hit: -hit.score), top)
        return [self._with_tubes(hit, sentence, masks) if tubes else hit for hit in hits]

    def _entries(self) -> dict[str, IndexEntry]:
        return self._indexer.update()

    @functools.cached_property
    def _scorer(self) -> scorers.Scorer:
        return scorers.Scorer(self._scorer_name)

    @functools.cached_property
    def _indexer(self) -> Indexer:
        return Indexer(self._folder, self._index_folder, self._fps, self._scorer)

    @functools.cached_property
    def _engine(self) -> ZeroShot:
        fps = max(self._fps, DEFAULT_FPS)
        return ZeroShot(fps, detectors.Detector(self._detector_name), self._scorer)

    def _hits(self, name: str, entry: IndexEntry, logits: np.ndarray) -> Iterator[Hit]:
        for timesteps, peak in spans.peak_spans(logits, round(_MAX_SECONDS_FROM_PEAK * self._fps)):
            ends = [timesteps.start, timesteps.stop]
            (start, end), (first, stop) = entry.seconds[ends].tolist(), entry.frames[ends].tolist()
            yield Hit(self._folder / name, start, end, first, stop, float(expit(peak)))

    def _with_tubes(self, hit: Hit, sentence: str, masks: bool) -> Hit:
        start, end = hit.start_seconds, hit.end_seconds
        try:
            result = Grounder(Runner(self._engine), self._tracker).ground(
                hit.video, sentence, start=start, end=end, masks=masks
            )
        except UserError as error:
            _log.warning("No tubes for a hit: %s", error)
            return hit
        return dataclasses.replace(hit, result=result)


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
