"""The few padded lengths for which a step is compiled."""

import bisect
from collections.abc import Sequence

import numpy as np


def optimal_lengths(lengths: Sequence[int], most: int) -> list[int]:
    """Returns at most `most` rising lengths that hold `lengths` with the least padding."""
    values, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], counts.cumsum()])
    # cost[i, j]: the frames in one bucket that holds values[i] to values[j].
    cost = (below[1:] - below[:-1, None]) * values.astype(float)
    cost[np.tril_indices(len(values), -1)] = np.inf
    best, edges = cost[0], [[int(value)] for value in values]
    for _ in range(min(most, len(values)) - 1):
        totals = np.vstack([best, best[:-1, None] + cost[1:]])
        edges = [
            [*edges[first - 1], int(values[last])] if first else edges[last]
            for last, first in enumerate(totals.argmin(0))
        ]
        best = totals.min(0)
    return edges[-1]


def padded_length(length: int, buckets: Sequence[int]) -> int:
    return buckets[bisect.bisect_left(buckets, length)]


def round_up(length: int) -> int:
    """Pads a length that is not known in advance, so that similar ones share a program."""
    return -(-length // 8) * 8
