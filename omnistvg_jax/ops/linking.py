"""Turns predictions for the sampled frames into spans and tubes (OmniSTVG, section 4.3)."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.ops import boxes


def best_span(boundary_logits: np.ndarray, frame_scores: np.ndarray) -> tuple[int, int]:
    """Returns the first and last frame of the best span, with first <= last.

    Args:
        boundary_logits: [T, 2] scores of each frame as the start and as the end.
        frame_scores: [T], added for every frame inside the span.
    """
    total = np.cumsum(frame_scores)
    starts = boundary_logits[:, 0] - (total - frame_scores)
    last = int(np.argmax(np.maximum.accumulate(starts) + boundary_logits[:, 1] + total))
    return int(np.argmax(starts[: last + 1])), last


def link_queries(boxes_cxcywh: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Links queries from frame to frame by Hungarian matching on box and class.

    Args:
        boxes_cxcywh: [T, Q, 4] fractions of the frame.
        probabilities: [T, Q, C] class probabilities.

    Returns:
        [T, Q], the query that belongs to each tube in each frame.
    """
    order = [np.arange(boxes_cxcywh.shape[1])]
    for frame in range(1, len(boxes_cxcywh)):
        previous = frame - 1, order[-1]
        cost = boxes.matching_cost(boxes_cxcywh[previous][:, None], boxes_cxcywh[frame])
        cost += np.abs(probabilities[previous][:, None] - probabilities[frame]).sum(-1)
        order.append(linear_sum_assignment(cost)[1])
    return np.stack(order)


def covered_frames(
    frame_ids: np.ndarray, timesteps: np.ndarray, num_frames: int
) -> tuple[int, int]:
    """Returns the video frames `[start, end)` that are nearest to a range of sampled frames."""
    edges = np.concatenate([[0], (frame_ids[:-1] + frame_ids[1:]) // 2 + 1, [num_frames]])
    return int(edges[timesteps[0]]), int(edges[timesteps[-1] + 1])


def interpolate(frame_ids: np.ndarray, sampled: np.ndarray, start: int, end: int) -> np.ndarray:
    """Interpolates boxes [T, 4] linearly over `[start, end)`, and repeats the outermost ones."""
    frames = np.arange(start, end)
    return np.stack([np.interp(frames, frame_ids, side) for side in sampled.T], axis=-1)


def pixel_boxes(
    size: tuple[int, int], frame_ids: np.ndarray, cxcywh: np.ndarray, start: int, end: int
) -> np.ndarray:
    """Returns an xyxy box for every frame of `[start, end)`, in an image of `size` (W, H)."""
    xyxy = boxes.to_xyxy(cxcywh).clip(0, 1) * np.tile(size, 2)
    # Saved predictions have two decimals. Rounding here makes them score the same as these.
    return interpolate(frame_ids, xyxy, start, end).round(2)
