"""Cuts a long video into windows, and finds those that hold parts of one event."""

from collections.abc import Sequence

import numpy as np

from omnistvg_jax.ops import boxes

_EDGE = 0.05  # The share of a window within which a span reaches its edge.
_AGREES = 0.5  # The IoU of two windows' spans, within the stretch that both see.


def sliding_windows(length: int, size: int) -> list[slice]:
    """Returns windows of `size` that overlap by half and cover `length`, or the one that fits."""
    if length <= size:
        return [slice(0, length)]
    starts = *range(0, length - size, -(-size // 2)), length - size
    return [slice(start, start + size) for start in starts]


def group_by_event(seen: np.ndarray, scores: Sequence[float]) -> list[list[int]]:
    """Groups the windows, beginning with the group of the surest.

    An event goes on in the next window if it reaches its own window's edge, and the two agree.

    Args:
        seen: [W, 2, 2] the start and the end of each window, and then of its best span.
    """
    order = np.argsort(seen[:, 0, 0])
    (windows, spans), free, found = seen[order].swapaxes(0, 1), set(range(len(seen))), []

    def goes_on(own: int, step: int) -> bool:
        if (other := own + step) not in free:
            return False
        side, both = int(step > 0), [own, other]
        is_cut = abs(spans[own, side] - windows[own, side]) <= _EDGE * np.ptp(windows[own])
        shared = spans[both].clip(windows[both, 0].max(), windows[both, 1].min()).astype(float)
        return bool(is_cut and boxes.iou(shared[0], shared[1]) >= _AGREES)

    for surest in np.argsort(-np.array(scores)[order], kind="stable").tolist():
        if surest in free:
            first = last = surest
            while goes_on(first, -1):
                first -= 1
            while goes_on(last, 1):
                last += 1
            found.append(order[first : last + 1].tolist())
            free.difference_update(range(first, last + 1))
    return found
