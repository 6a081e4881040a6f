"""Finds the rate at which one batch size reaches a target score in the fewest steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from omnistvg_jax.report.scaling_results import BatchResult, RateRun

# Takes a factor on the rates, a seed and the last step. Gives None if that run has no result yet.
GetRun = Callable[[float, int, int], RateRun | None]


@dataclasses.dataclass(frozen=True)
class RateSearch:
    """Each run follows from the earlier results alone, so every process plans the same runs."""

    ratio: float  # Between neighbouring rates.
    max_rates: int
    seeds: Sequence[int]  # The rate is tuned on the first, and the others repeat the best.

    def run(self, empty: BatchResult, guess: float, steps: int, get: GetRun) -> BatchResult:
        """Starts near the factor `guess`, and ends when both neighbours of the best are worse."""
        result, tried = empty, dict[int, RateRun]()
        exponent: int | None = math.floor(math.log(guess, self.ratio) + 1e-9)
        while exponent is not None and len(tried) < self.max_rates:
            # A run that needs more steps than the best so far cannot win, so it stops there.
            best_steps = result.best.steps if tried else None
            last_step = steps if best_steps is None else max(math.ceil(best_steps - 1e-9), 1)
            if not (run := get(self.ratio**exponent, self.seeds[0], last_step)):
                return dataclasses.replace(result, is_complete=False)
            tried[exponent] = run
            result = dataclasses.replace(result, tuning=[tried[n] for n in sorted(tried)])
            if run.run.status == "failed":  # It says nothing about the rate.
                return result
            best = min(tried, key=lambda n: tried[n].rank)
            # The lower rate comes first, as the square-root rule is too high for a large batch.
            neighbours = [best - 1] + [best + 1] * (tried[best].run.status != "diverged")
            exponent = next((n for n in neighbours if n not in tried), None)
        if result.best.steps is None:
            return result
        repeats = [get(self.ratio**best, seed, steps) for seed in self.seeds[1:]]
        return dataclasses.replace(
            result, repeats=list(filter(None, repeats)), is_complete=all(repeats)
        )
