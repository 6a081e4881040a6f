"""Converts an annotation into labels for the frames that were sampled."""

import numpy as np

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.annotations import is_absent
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.ops import boxes


def sample_labels(
    label: Annotation, frame_ids: np.ndarray, num_frames: int
) -> dict[str, np.ndarray]:
    """Returns `span` [2] (both ends included), `boxes_cxcywh` [T, N, 4] and `box_mask` [T, N].

    A span or an object that falls between two sampled frames moves to the nearer one. The span of
    an absent sentence is [0, -1], which is empty.
    """
    if label.start >= num_frames and not is_absent(label):
        raise UserError(f"st_frame is {label.start + 1}, but the video has {num_frames} frames.")
    inside = _timesteps_in(frame_ids, label.start, label.end)
    xyxy = np.zeros((len(frame_ids), len(label.tubes), 4), np.float32)
    for index, tube in enumerate(label.tubes):
        start, end = max(tube.start, label.start), min(tube.end, label.end)
        if start < end:
            timesteps = inside[_timesteps_in(frame_ids[inside], start, end)]
            frames = frame_ids[timesteps].clip(start, end - 1)
            xyxy[timesteps, index] = tube.boxes_xyxy[frames - tube.start]
    size = np.array([label.width, label.height] * 2, np.float32)
    cxcywh = boxes.to_cxcywh((xyxy / size).clip(0, 1))
    return {
        "span": np.array([0, -1] if is_absent(label) else inside[[0, -1]], np.int32),
        "boxes_cxcywh": cxcywh,
        "box_mask": (cxcywh[..., 2:] > 0).all(-1),
    }


def _timesteps_in(frame_ids: np.ndarray, start: int, end: int) -> np.ndarray:
    inside = np.flatnonzero((frame_ids >= start) & (frame_ids < end))
    return (
        inside if inside.size else np.abs(frame_ids - (start + end - 1) / 2).argmin(keepdims=True)
    )
