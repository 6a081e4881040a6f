"""Length bucketing: videos are padded to a few lengths, so that few programs are compiled."""

import bisect
from collections.abc import Sequence

import numpy as np


def optimal_lengths(lengths: Sequence[int], most: int) -> list[int]:
    """Returns at most `most` increasing bucket lengths that minimise the padding of `lengths`."""
    values, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], counts.cumsum()])
    # cost[i, j]: the padded frames in a bucket that holds the lengths values[i] to values[j].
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
    """Rounds up to a multiple of 8, so that inputs of similar length share a compiled program."""
    return -(-length // 8) * 8
