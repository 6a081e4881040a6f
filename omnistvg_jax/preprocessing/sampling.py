"""Which frames of a video are kept, and its annotation in those frames."""

import dataclasses
from typing import Any

import numpy as np

from omnistvg_jax.annotations import Grounding
from omnistvg_jax.errors import UserError
from omnistvg_jax.ops import boxes


@dataclasses.dataclass(frozen=True)
class Clip:
    """A sampled video and a sentence: all that inference may know."""

    caption: str
    jpegs: list[bytes]
    frame_ids: np.ndarray
    num_frames: int
    fps: float
    width: int
    height: int

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Clip":
        return cls(
            caption=record["caption"].decode(),
            jpegs=list(record["frames"]),
            frame_ids=np.asarray(record["frame_ids"]),
            num_frames=int(record["num_frames"]),
            fps=float(record["fps"]),
            width=int(record["width"]),
            height=int(record["height"]),
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def select(self, frames: slice) -> "Clip":
        return dataclasses.replace(self, jpegs=self.jpegs[frames], frame_ids=self.frame_ids[frames])


def choose_frames(num_frames: int, fps: float, *, rate: float, most: int) -> np.ndarray:
    """Returns about `rate` frames a second, evenly spaced from the first frame to the last."""
    count = min(max(round((num_frames - 1) / fps * rate) + 1, 2), most, num_frames)
    return np.linspace(0, num_frames - 1, count).round().astype(np.int32)


def sample_labels(truth: Grounding, frame_ids: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `span` [2] (both ends included), `boxes_cxcywh` [T, N, 4] and `box_mask` [T, N].

    A span or an object that falls between two samples moves to the nearer one.
    """
    if truth.start > frame_ids[-1]:
        raise UserError(
            f"st_frame is {truth.start + 1}, but the video has {frame_ids[-1] + 1} frames."
        )
    inside = _samples_in(frame_ids, truth.start, truth.end)
    xyxy = np.zeros((len(frame_ids), len(truth.tubes), 4), np.float32)
    for index, tube in enumerate(truth.tubes):
        start, end = max(tube.start, truth.start), min(tube.end, truth.end)
        if start < end:
            samples = inside[_samples_in(frame_ids[inside], start, end)]
            frames = frame_ids[samples].clip(start, end - 1)
            xyxy[samples, index] = tube.boxes_xyxy[frames - tube.start]
    size = np.array([truth.width, truth.height] * 2, np.float32)
    cxcywh = boxes.to_cxcywh((xyxy / size).clip(0, 1))
    return {
        "span": inside[[0, -1]].astype(np.int32),
        "boxes_cxcywh": cxcywh,
        "box_mask": (cxcywh[..., 2:] > 0).all(-1),
    }


def _samples_in(frame_ids: np.ndarray, start: int, end: int) -> np.ndarray:
    inside = np.flatnonzero((frame_ids >= start) & (frame_ids < end))
    return (
        inside if inside.size else np.abs(frame_ids - (start + end - 1) / 2).argmin(keepdims=True)
    )
