"""The records of a prepared split, as tasks pass them to models.

A sample holds a video and a sentence. Labels are a separate type, so inference cannot read them.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.core.typed import Record


class RecordSummary(Record):
    """A record's metadata, which is available without reading its frames or features."""

    key: str
    row: int  # The stored row that holds the video.
    video: str
    caption: str
    length: int  # In sampled frames, or clips.
    sentence_row: int | None = None  # The row that holds the sentence, if it is another one.
    tokens: int = 0  # The sentence's length, if it is stored as features.
    mended: Sequence[str] = ()  # The kinds of mistake that were corrected automatically.


class TubeSummary(RecordSummary):
    span: Sequence[int]  # The event's first and last sampled frame.
    positions: Sequence[int]  # Each object's word, counted from the split's `position_base`.
    categories: Sequence[str | None]

    @property
    def is_absent(self) -> bool:
        """Whether the sentence is not true of the video. Its span then ends before it starts."""
        return self.span[1] < self.span[0]


class MomentSummary(RecordSummary):
    duration: float
    windows: Sequence[Sequence[float]]  # Seconds.
    grades: Sequence[
        Sequence[float]
    ] = ()  # Pairs of a clip's index and its summed saliency ratings.

    def spans(self, clip_seconds: float, part: slice | None = None) -> np.ndarray:
        """Returns [N, 2] starts and ends, as fractions of the video or of the clips in `part`."""
        first, end = (part.start, part.stop) if part else (0, self.length)
        seconds = np.reshape(self.windows, (-1, 2)) - first * clip_seconds
        return (seconds / ((end - first) * clip_seconds)).clip(0, 1)


@dataclasses.dataclass(frozen=True)
class TubeSample:
    """A sentence and a video's sampled frames: the input of a model that predicts tubes."""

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
    span: np.ndarray  # [2] first and last sampled frame
    boxes_cxcywh: np.ndarray  # [T, N, 4]
    box_mask: np.ndarray  # [T, N]
    positions: Sequence[int]  # Each object's word, counted from 0.
    categories: Sequence[str | None]


@dataclasses.dataclass(frozen=True)
class MomentSample:
    """The features of a sentence and of a video's clips: the input of moment retrieval."""

    caption: str
    clips: np.ndarray  # [T, D]
    words: np.ndarray  # [L, D]
    clip_seconds: float
    duration: float

    def __len__(self) -> int:
        return len(self.clips)


class MomentLabels(Record):
    spans: np.ndarray  # [N, 2] starts and ends, as fractions of the clips
    grades: Sequence[Sequence[float]] = ()  # As in `MomentSummary`.
