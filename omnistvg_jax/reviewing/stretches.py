"""Divides a recording into the stretches that are checked one at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_MIN_STILL_SECONDS = 10.0
# This much of a still picture goes to the movement beside it. It shows how that began and ended.
_CONTEXT_SECONDS = 1.5
_MAX_SECONDS = {False: 20.0, True: 300.0}  # The length of a stretch, by whether it is still.
EXAMINED_SECONDS = 3.0  # The part of a still stretch that is grounded, and stands for all of it.


class Stretch(NamedTuple):
    """The rows `[start, stop)` of a video's entry in the search index."""

    start: int
    stop: int
    is_still: bool

    def cost(self, seconds: np.ndarray) -> int:
        """Returns the seconds of video that checking it may have to ground."""
        length = seconds[self.stop] - seconds[self.start]
        return math.ceil(EXAMINED_SECONDS if self.is_still else length)


def divide(still_runs: Iterable[range], seconds: np.ndarray) -> Iterator[Stretch]:
    """Yields stretches that cover every row once. `seconds` holds the rows' edges."""
    is_still = np.zeros(len(seconds) - 1, bool)
    for run in still_runs:
        start, end = seconds[[run.start, run.stop]]
        if end - start >= _MIN_STILL_SECONDS:
            start += _CONTEXT_SECONDS * (run.start > 0)
            end -= _CONTEXT_SECONDS * (run.stop < len(is_still))
            is_still[seconds.searchsorted(start) : seconds.searchsorted(end, "right") - 1] = True
    changes = [0, *(np.flatnonzero(np.diff(is_still)) + 1).tolist(), len(is_still)]
    for first, stop in itertools.pairwise(changes):
        still = bool(is_still[first])
        count = math.ceil((seconds[stop] - seconds[first]) / _MAX_SECONDS[still])
        edges = np.unique(np.linspace(first, stop, count + 1).round().astype(int)).tolist()
        yield from (Stretch(*ends, still) for ends in itertools.pairwise(edges))
