"""Cuts a long video into windows, and finds those that contain parts of the same event."""

from collections.abc import Sequence

import numpy as np

from omnistvg_jax.ops import boxes

_EDGE_MARGIN = 0.05  # A span that ends this close to its window's edge counts as cut off.
_MIN_IOU = 0.5  # Between the spans of two windows, measured where the windows overlap.


def sliding_windows(length: int, size: int) -> list[slice]:
    """Returns windows of `size` that overlap by half and cover `length`, or the one that fits."""
    if length <= size:
        return [slice(0, length)]
    starts = *range(0, length - size, -(-size // 2)), length - size
    return [slice(start, start + size) for start in starts]


def group_by_event(intervals: np.ndarray, scores: Sequence[float]) -> list[list[int]]:
    """Returns groups of window indices, starting with the group of the highest score.

    An event continues into the neighbouring window if its span is cut off by the edge of its own
    window, and the spans of the two windows agree.

    Args:
        intervals: [W, 2, 2] the start and end of each window, followed by those of its best span.
        scores: [W] the score of each window's best span.
    """
    order = np.argsort(intervals[:, 0, 0])
    windows, spans = intervals[order].swapaxes(0, 1)
    ungrouped, groups = set(range(len(intervals))), []

    def continues(index: int, step: int) -> bool:
        if index + step not in ungrouped:
            return False
        side, pair = int(step > 0), [index, index + step]
        margin = abs(spans[index, side] - windows[index, side])
        is_cut = margin <= _EDGE_MARGIN * np.ptp(windows[index])
        shared = spans[pair].clip(windows[pair, 0].max(), windows[pair, 1].min()).astype(float)
        return bool(is_cut and boxes.iou(shared[0], shared[1]) >= _MIN_IOU)

    for best in np.argsort(-np.array(scores)[order], kind="stable").tolist():
        if best in ungrouped:
            first = last = best
            while continues(first, -1):
                first -= 1
            while continues(last, 1):
                last += 1
            groups.append(order[first : last + 1].tolist())
            ungrouped.difference_update(range(first, last + 1))
    return groups
