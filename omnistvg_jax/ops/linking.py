"""From predictions in sampled frames to spans and tubes (paper, section 4.3), in NumPy."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.ops import boxes


def best_span(boundary_logits: np.ndarray, frame_scores: np.ndarray) -> tuple[int, int]:
    """Returns the first and last frame of the best span, with first <= last.

    Args:
        boundary_logits: [T, 2] scores of each frame as the start and as the end.
        frame_scores: [T], added for every frame that the span holds.
    """
    total = np.cumsum(frame_scores)
    starts = boundary_logits[:, 0] - (total - frame_scores)
    last = int(np.argmax(np.maximum.accumulate(starts) + boundary_logits[:, 1] + total))
    return int(np.argmax(starts[: last + 1])), last


def link_queries(boxes_cxcywh: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Chains queries from frame to frame by Hungarian matching on box and class.

    Args:
        boxes_cxcywh: [T, Q, 4] fractions of the frame.
        probabilities: [T, Q, C] class probabilities.

    Returns:
        [T, Q], the query that belongs to each tube in each frame.
    """
    order = [np.arange(boxes_cxcywh.shape[1])]
    for now in range(1, len(boxes_cxcywh)):
        tails = now - 1, order[-1]
        cost = boxes.matching_cost(boxes_cxcywh[tails][:, None], boxes_cxcywh[now])
        cost += np.abs(probabilities[tails][:, None] - probabilities[now]).sum(-1)
        order.append(linear_sum_assignment(cost)[1])
    return np.stack(order)


def covered_frames(frame_ids: np.ndarray, samples: np.ndarray, num_frames: int) -> tuple[int, int]:
    """Returns the frames `[start, end)` nearest to the stretch of the rising `samples`."""
    edges = np.concatenate([[0], (frame_ids[:-1] + frame_ids[1:]) // 2 + 1, [num_frames]])
    return int(edges[samples[0]]), int(edges[samples[-1] + 1])


def interpolate(frame_ids: np.ndarray, sampled: np.ndarray, start: int, end: int) -> np.ndarray:
    """Fills frames `[start, end)` from boxes [T, 4]: linear between samples, still beyond."""
    frames = np.arange(start, end)
    return np.stack([np.interp(frames, frame_ids, side) for side in sampled.T], axis=-1)


def pixel_boxes(
    size: tuple[int, int], frame_ids: np.ndarray, cxcywh: np.ndarray, start: int, end: int
) -> np.ndarray:
    """Returns an xyxy box for every frame of `[start, end)`, in a picture of `size` (W, H)."""
    xyxy = boxes.to_xyxy(cxcywh).clip(0, 1) * np.tile(size, 2)
    # Rounded as in a file, so that scoring the saved predictions gives the same figures.
    return interpolate(frame_ids, xyxy, start, end).round(2)
