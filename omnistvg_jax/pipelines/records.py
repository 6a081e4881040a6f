"""What a prepared split holds, as tasks hand it to models.

A question is a video and a sentence: all that inference may know. Labels travel apart from it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.core.typed import Record


class RecordSummary(Record):
    """What is known of a record without reading it."""

    key: str
    row: int
    video: str
    caption: str
    length: int  # In sampled frames, or clips.
    sentence_row: int | None = None  # If the sentence is stored apart from its video.
    tokens: int = 0  # If it is stored as features.
    mended: Sequence[str] = ()


class TubeSummary(RecordSummary):
    span: Sequence[int]  # The event's first and last sample.
    positions: Sequence[int]  # As the annotations count them.
    categories: Sequence[str | None]


class MomentSummary(RecordSummary):
    duration: float
    windows: Sequence[Sequence[float]]  # Seconds.
    grades: Sequence[Sequence[float]] = ()  # Clips, each with the sum of its ratings.

    def spans(self, clip_seconds: float, part: slice | None = None) -> np.ndarray:
        """Returns [N, 2] starts and ends, as fractions of the time that those clips cover."""
        first, end = (part.start, part.stop) if part else (0, self.length)
        seconds = np.reshape(self.windows, (-1, 2)) - first * clip_seconds
        return (seconds / ((end - first) * clip_seconds)).clip(0, 1)


@dataclasses.dataclass(frozen=True)
class TubeSample:
    """The question for a model of tubes."""

    caption: str
    jpegs: list[bytes] | DiskBackedList[bytes]
    frame_ids: np.ndarray
    num_frames: int
    fps: float
    width: int
    height: int

    def __len__(self) -> int:
        return len(self.frame_ids)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


class TubeLabels(Record):
    span: np.ndarray  # [2] first and last sample
    boxes_cxcywh: np.ndarray  # [T, N, 4]
    box_mask: np.ndarray  # [T, N]
    positions: Sequence[int]  # Counted from 0.
    categories: Sequence[str | None]


@dataclasses.dataclass(frozen=True)
class MomentSample:
    """The question for a model of moments."""

    caption: str
    clips: np.ndarray  # [T, D]
    words: np.ndarray  # [L, D]
    clip_seconds: float
    duration: float

    def __len__(self) -> int:
        return len(self.clips)


class MomentLabels(Record):
    spans: np.ndarray  # [N, 2] starts and ends, as fractions of the clips
    grades: Sequence[Sequence[float]] = ()
