"""Finds where the picture stands still, by frame differences that a small movement exceeds.

The index's embeddings cannot do this: a distant person's fall moves them less than noise does.
"""

from collections.abc import Iterable, Iterator

import numpy as np

SIZE = 64, 64  # Of the thumbnails that are compared. Averaging down to them removes sensor noise.
_CONTRAST_FRACTION = 0.25  # A pixel has changed by this much of the picture's standard deviation...
_DIFFERENCE_RANGE = 6, 14  # ...or by these 8-bit values, in a very dark or a very vivid picture.
_MIN_CHANGED_PIXELS = 3
# A camera writes its clock near the top or the bottom, so a change there counts for less.
_ROW_WEIGHTS = np.pad(np.ones(SIZE[0] - 14), 7, constant_values=1 / 8)


def still_runs(thumbnails: Iterable[np.ndarray]) -> Iterator[range]:
    """Divides RGB thumbnails of `SIZE` into runs, in each of which all look like the first."""
    first, start, stop = None, 0, 0
    for thumbnail in thumbnails:
        if first is None or _has_changed(first, thumbnail):
            if stop:
                yield range(start, stop)
            first, start = thumbnail.astype(np.int16), stop
        stop += 1
    if stop:
        yield range(start, stop)


def _has_changed(before: np.ndarray, after: np.ndarray) -> bool:
    least = np.clip(_CONTRAST_FRACTION * before.std((0, 1)).mean(), *_DIFFERENCE_RANGE)
    changed = np.abs(after - before).max(-1) > least
    return bool(changed.sum(1) @ _ROW_WEIGHTS >= _MIN_CHANGED_PIXELS)
