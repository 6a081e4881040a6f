"""What a scaling experiment has measured, and the advice that follows from it."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Sequence

from omnistvg_jax.report import scaling_fit
from omnistvg_jax.report.sweep import SweepRun

SLACK = 0.1  # A smaller batch is advised if it takes at most this share longer than the fastest.


@dataclasses.dataclass(frozen=True)
class RateRun:
    """One run at one batch size and rate."""

    batch_size: int
    rate_factor: float
    target: float
    run: SweepRun

    @property
    def scores(self) -> dict[int, float]:
        """The validation score by the step."""
        return {n // self.batch_size: x[self.run.metric] for n, x in self.run.curve.items()}

    @functools.cached_property
    def steps(self) -> float | None:
        """Where the line through the validations first meets the target, if it does."""
        points = list(self.scores.items())
        if self.starts_at_target:
            return points[0][0]
        for (earlier, below), (step, score) in itertools.pairwise(points):
            if score >= self.target:
                return earlier + (step - earlier) * (self.target - below) / (score - below)
        return None

    @property
    def starts_at_target(self) -> bool:
        """If so, `steps` is only an upper bound."""
        return next(iter(self.scores.values()), -math.inf) >= self.target

    @property
    def rank(self) -> tuple[float, bool, float, float]:
        """Sorts the best run first. Those that miss the target are ranked by their scores."""
        steps, best = math.inf if self.steps is None else self.steps, self.scores.values()
        return steps, self.run.status != "finished", -max(best, default=0), self.rate_factor


@dataclasses.dataclass(frozen=True)
class BatchResult:
    batch_size: int
    learning_rate: float  # The config's, which `rate_factor` multiplies.
    tuning: Sequence[RateRun]  # The first seed's run at each rate.
    repeats: Sequence[RateRun] = ()  # The other seeds' runs at the best rate.
    is_complete: bool = True  # False if runs are still to come.

    @property
    def best(self) -> RateRun:
        return min(self.tuning, key=lambda run: run.rank)

    @property
    def seeds(self) -> list[RateRun]:
        return [self.best, *self.repeats] if self.tuning else []

    @property
    def rate(self) -> float:
        return self.learning_rate * self.best.rate_factor

    @property
    def is_bracketed(self) -> bool:
        """Tells whether both a lower and a higher rate than the best were tried."""
        factors = [run.rate_factor for run in self.tuning]
        return min(factors) < self.best.rate_factor < max(factors)

    @property
    def problem(self) -> str:
        """Says why this batch size has no number of steps, or is empty if it has one."""
        if failed := [x.run for x in (*self.tuning, *self.repeats) if x.run.status == "failed"]:
            return f"a run failed: {failed[0].error}"
        if not self.is_complete:
            return "its runs are not finished"
        if self.best.steps is None:
            if not (scores := [score for run in self.tuning for score in run.scores.values()]):
                return "every run diverged"
            examples = self.batch_size * max(step for x in self.tuning for step in x.scores)
            best = f"the best score was {max(scores):.1f}"
            return f"no rate reached the target in {examples:,} examples, and {best}"
        if missed := [str(x.run.seed) for x in self.repeats if x.steps is None]:
            return f"the target was not reached with seed {', '.join(missed)}"
        if any(run.starts_at_target for run in self.seeds):
            return "the first validation had already reached the target, so choose a higher one"
        return ""

    @property
    def steps(self) -> float:
        """The geometric mean over the seeds, if there is no `problem`."""
        return statistics.geometric_mean(run.steps for run in self.seeds if run.steps)

    @property
    def noise_scale(self) -> float | None:
        """Late in the runs at the best rate. It needs a squared gradient that is positive."""
        variance, squared = self.average("noise/variance"), self.average("noise/squared_gradient")
        return variance / squared if variance and squared and squared > 0 else None

    def average(self, name: str) -> float | None:
        values = [x.run.averages[name] for x in self.seeds if name in x.run.averages]
        return statistics.mean(values) if values else None


@dataclasses.dataclass(frozen=True)
class Advice:
    devices: int
    batch_size: int
    rate_factor: float
    learning_rate: float
    hours: float  # To the target, without validation, and as if communication took no time.


@dataclasses.dataclass(frozen=True)
class CaseResult:
    name: str
    batches: Sequence[BatchResult]

    @property
    def measured(self) -> list[BatchResult]:
        return [batch for batch in self.batches if not batch.problem]

    @functools.cached_property
    def critical_batch(self) -> scaling_fit.CriticalBatch | None:
        return scaling_fit.fit_critical_batch({x.batch_size: x.steps for x in self.measured})

    def advise(self, devices: int) -> Advice | None:
        """Chooses among the measured batch sizes that give each device an example."""
        seconds = {
            x.batch_size / (x.average("devices") or 1): x.batch_size / speed
            for x in self.measured
            if (speed := x.average("videos_per_second"))
        }
        usable = [batch for batch in self.measured if batch.batch_size >= devices]
        if not (usable and (line := scaling_fit.fit_step_seconds(seconds))):
            return None
        fixed, each = line
        # A device may be no faster with fewer examples than it had in any run.
        examples = [max(math.ceil(x.batch_size / devices), min(seconds)) for x in usable]
        hours = [x.steps * (fixed + each * n) / 3600 for x, n in zip(usable, examples, strict=True)]
        return next(
            Advice(devices, batch.batch_size, batch.best.rate_factor, batch.rate, own)
            for batch, own in zip(usable, hours, strict=True)
            if own <= (1 + SLACK) * min(hours)
        )


@dataclasses.dataclass(frozen=True)
class ScalingResults:
    config: str  # As `--config` names it.
    metric: str
    target: float
    device_kind: str
    device_counts: Sequence[int]  # Those to give advice for.
    cases: Sequence[CaseResult]
