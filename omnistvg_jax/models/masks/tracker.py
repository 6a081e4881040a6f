"""Loads SAM 2.1 when it is first needed, and follows objects with a progress bar."""

import contextlib
import dataclasses
import datetime
import functools
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import numpy as np
import tqdm

from omnistvg_jax.core import progress
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.formats.masks import EMPTY, CroppedMask, Masks
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.masks.propagation import Propagation, Target
from omnistvg_jax.pretrained import hub, segmenter

_log = logging.getLogger(__name__)
_CPU_SIDE = 512
_SIDES = range(256, 2049, 64)
_TIMED_MASKS = range(8, 20)
_MIN_ANNOUNCED_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class MaskTracker:
    source: str
    side: int | None  # None chooses by the device, once the model is needed.

    @classmethod
    def named(cls, source: str | os.PathLike[str] | None = None, side: int | None = None) -> Self:
        """Fills in the defaults of the user's options."""
        return cls(os.fspath(source or segmenter.DEFAULT), side)

    def __post_init__(self) -> None:
        if self.side is not None and (not isinstance(self.side, int) or self.side not in _SIDES):
            raise UserError(
                f"The mask size must be a multiple of {_SIDES.step} from {_SIDES[0]} to "
                f"{_SIDES[-1]}, not {self.side!r}."
            )

    def identity(self) -> object:
        return [hub.identity(self.source), self._side]

    @property
    def _side(self) -> int:
        on_cpu = jax.default_backend() == "cpu"
        return self.side or (_CPU_SIDE if on_cpu else segmenter.TRAINED_SIDE)

    @functools.cached_property
    def _segmenter(self) -> segmenter.Segmenter:
        return segmenter.Segmenter(self.source, self._side)

    @contextlib.contextmanager
    def job(self, video: Video, masks: int) -> Iterator["Job"]:
        """Loads the model, and shows the progress towards that many masks."""
        model = self._segmenter
        with progress.bar(None, "Tracking", total=masks, leave=False, unit="mask") as bar:
            yield Job(video, model, bar, remaining=masks)


@dataclasses.dataclass
class Job:
    video: Video
    model: segmenter.Segmenter
    bar: tqdm.tqdm
    remaining: int
    _store: DiskBackedList[CroppedMask] = dataclasses.field(default_factory=DiskBackedList)
    _made: int = 0
    _start: float = 0.0

    def follow(self, objects: Sequence[tuple[Tube, list[Target]]]) -> list[Tube]:
        """Gives each tube the masks and boxes of its targets, one for each shot in order.

        The tube of an object that is never seen comes back with no frames.
        """
        for group in _overlapping([target for _, shots in objects for target in shots]):
            Propagation(self.video, self.model, self._store, self._advance).run(group)
        masks = Masks(self._store, np.zeros(0), (self.video.height, self.video.width))
        return [_filled(tube, shots, masks) for tube, shots in objects]

    def _advance(self, is_expected: bool) -> None:
        """Says once how long the rest will take. The first masks wait for the compiler."""
        self.bar.update(count := min(is_expected, self.remaining))
        self.remaining, self._made = self.remaining - count, self._made + 1
        if self._made == _TIMED_MASKS.start:
            self._start = time.perf_counter()
        if self._made == _TIMED_MASKS.stop:
            each = (time.perf_counter() - self._start) / len(_TIMED_MASKS)
            if (seconds := round(each * self.remaining)) >= _MIN_ANNOUNCED_SECONDS:
                left = datetime.timedelta(seconds=seconds)
                _log.info("The other %d masks will take about %s.", self.remaining, left)


def _overlapping(targets: Sequence[Target]) -> Iterator[list[Target]]:
    """Groups the targets so that no two groups share a frame."""
    group: list[Target] = []
    stop = 0
    for target in sorted(targets, key=lambda target: target.frames.start):
        if group and target.frames.start >= stop:
            yield group
            group = []
        group.append(target)
        stop = max(stop, target.frames.stop)
    if group:
        yield group


def _filled(tube: Tube, shots: list[Target], masks: Masks) -> Tube:
    found = {frame: row for target in shots for frame, row in target.found.items()}
    frames = range(min(found, default=0), max(found, default=-1) + 1)
    table = np.array([found.get(n, (EMPTY, 0, 0, 0, 0)) for n in frames], int).reshape(-1, 5)
    xyxy, masks = table[:, 1:].astype(float), dataclasses.replace(masks, rows=table[:, 0])
    return dataclasses.replace(
        tube, start=frames.start, boxes_xyxy=xyxy, masks=masks, confidence=None
    )
