"""Measures the gradient noise scale and the update-to-weight ratios of a training step.

The simple noise scale (McCandlish et al., 2018) is the total variance of one example's gradient
over the squared norm of the true gradient. Two independent batches of B videos, whose gradients at
the same weights are a and b, give unbiased estimates of both: B |a - b|^2 / 2, and a . b.

The gradients of a step's own microbatches or devices would be free, but they are not independent,
because the videos of a group share a length. We therefore draw a second batch. The arithmetic runs
on the host, so it needs no device memory and no compilation.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np

from omnistvg_jax.core import hosts
from omnistvg_jax.core.arrays import Batch, Params
from omnistvg_jax.training.nonfinite import StepResult, StepRunner
from omnistvg_jax.training.optimizer import by_part
from omnistvg_jax.training.state import TrainState

VARIANCE, SQUARED_GRADIENT = "noise/variance", "noise/squared_gradient"
_FIRST_UNUSED_STEP = 10**9  # The second batches are those of steps that no run reaches.
Shards = list[np.ndarray]


class StepStatistics:
    def __init__(self, run_step: StepRunner, batch_size: int, every: int) -> None:
        """Measures one step in `every`, or none if that is 0."""
        self._run_step, self._batch_size, self._every = run_step, batch_size, every

    def run(
        self, state: TrainState, step: int, batches: Iterator[Batch]
    ) -> tuple[TrainState, StepResult, dict[str, float]]:
        """Runs `step`, counted from 0, and also returns its statistics if it is measured."""
        if not self._every or (step + 1) % self._every:
            return *self._run_step(state, step, batches), {}
        other_step, local_sums = _FIRST_UNUSED_STEP + step // self._every, {}
        second = list(_shards(self._run_step.independent_gradients(state, other_step)))
        before = {part: list(_shards(own)) for part, own in by_part(state.params).items()}

        def compare(gradients: Params) -> None:
            local_sums[""] = _sums(second, _shards(gradients))

        state, result = self._run_step(state, step, batches, compare)
        if result.cause:  # The step was skipped, or repeated with fewer videos.
            return state, result, {}
        for part, own in by_part(state.params).items():
            local_sums[part] = _sums(before[part], _shards(own))
        by_host = hosts.gather(local_sums)
        sums = {name: np.sum([own[name] for own in by_host], axis=0) for name in local_sums}
        sums = {name: x.tolist() for name, x in sums.items() if np.isfinite(x).all()}
        noise = sums.pop("", None)
        scalars = {f"update_ratio/{p}": math.sqrt(x[2] / x[0]) for p, x in sums.items() if x[0]}
        if noise:
            scalars |= {VARIANCE: self._batch_size * noise[2] / 2, SQUARED_GRADIENT: noise[1]}
        return state, result, scalars


def _shards(arrays: Params) -> Iterator[np.ndarray]:
    """Copies this host's share of the arrays, such that each element is on exactly one host."""
    for array in jax.tree.leaves(arrays):
        yield from (np.array(x.data) for x in array.addressable_shards if x.replica_id == 0)


def _sums(first: Shards, second: Iterator[np.ndarray]) -> np.ndarray:
    """Returns |a|^2, a . b and |a - b|^2 for the vectors that these shards make up."""
    sums = np.zeros(3)
    with np.errstate(invalid="ignore", over="ignore"):
        for a, b in zip(first, second, strict=True):
            sums += np.vdot(a, a), np.vdot(a, b), np.vdot(difference := a - b, difference)
    return sums
