"""Fits the critical batch size, and the time of a step, to the results of a scaling experiment."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from scipy import optimize, stats

MIN_BATCH_SIZES = 3  # The curve has two parameters, and the interval needs a residual.
_REACH = 100  # The fit looks this many times below the smallest batch, and above the largest.
_GRID_POINTS = 4001
_CONFIDENCE = 0.95


@dataclasses.dataclass(frozen=True)
class CriticalBatch:
    """The curve `steps = min_steps * (1 + size / batch)` of McCandlish et al. (2018)."""

    size: float | None  # None if the best curve is flat or scales perfectly, or if any size fits.
    min_steps: float | None
    low: float | None  # The ends of the 95% interval, or None where the data sets no bound.
    high: float | None


def fit_critical_batch(steps: Mapping[int, float]) -> CriticalBatch | None:
    """Fits the logarithm of the steps at each batch size by least squares, if there are enough.

    The interval holds every critical batch size that an F-test does not reject.
    """
    if len(steps) < MIN_BATCH_SIZES:
        return None
    batches, freedom = np.array(list(steps)), len(steps) - 2
    sizes = np.geomspace(batches.min() / _REACH, batches.max() * _REACH, _GRID_POINTS)
    log_min_steps = np.log(list(steps.values())) - np.log1p(sizes[:, None] / batches)
    errors = log_min_steps.var(axis=1)
    best = errors.argmin()
    limit = errors[best] * (1 + stats.f.ppf(_CONFIDENCE, 1, freedom) / freedom)
    accepted = np.flatnonzero(errors <= limit)
    size, low, high = (
        float(sizes[index]) if 0 < index < _GRID_POINTS - 1 else None
        for index in (best, accepted[0], accepted[-1])
    )
    size = size if low or high else None
    return CriticalBatch(size, size and float(np.exp(log_min_steps[best].mean())), low, high)


def fit_step_seconds(seconds: Mapping[float, float]) -> tuple[float, float] | None:
    """Maps the times by examples on a device to a fixed time, and a time for each example."""
    if len(seconds) < 2:
        return None
    examples, times = np.array(list(seconds.items())).T
    terms = np.stack([np.ones_like(examples), examples], axis=1)
    (fixed, each), _ = optimize.nnls(
        terms / times[:, None], np.ones_like(times)
    )  # Relative errors.
    return float(fixed), float(each)
