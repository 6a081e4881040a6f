"""The experiment of `omnistvg scaling`: the steps to a target score, at each batch size."""

import copy
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence

import jax
from ml_collections import ConfigDict

from omnistvg_jax import tasks
from omnistvg_jax.core import hosts, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.pipelines import sources
from omnistvg_jax.report import scaling as scaling_report
from omnistvg_jax.report.scaling_results import BatchResult, CaseResult, RateRun, ScalingResults
from omnistvg_jax.training import sweep
from omnistvg_jax.training.goal import Goal
from omnistvg_jax.training.rate_search import RateSearch
from omnistvg_jax.training.sweep_results import PlannedRun, StoredResult, SweepResults

_log = logging.getLogger(__name__)
_BATCH_MULTIPLES = 1, 2, 4, 8, 16  # Of the config's batch size.
_BUDGET_MULTIPLE = 4  # Of the config's number of examples.
_TARGET_SHARE = 0.9  # Of the best score of the config's own run.
_REFERENCE_POINTS = 10
_WAIT_SECONDS = 30
GetResult = Callable[[PlannedRun], StoredResult | None]


@dataclasses.dataclass(frozen=True)
class ScalingOptions:
    """The flags of the command. What is None has a default that depends on the config."""

    name: str
    batches: Sequence[int] | None
    target: float | None
    budget: int | None  # The most examples that a run sees.
    max_rates: int
    rate_ratio: float
    start_power: float
    points: int
    device_counts: Sequence[int]
    wandb: str | None


class Experiment:
    def __init__(
        self, configs: sweep.Configs, folder: storage.Path, options: ScalingOptions
    ) -> None:
        """Takes the config of each case and seed, and refuses mistakes before it opens the data."""
        self._configs, self._options, self._results = configs, options, SweepResults(folder)
        self._runner = sweep.Runner(self._results, options.wandb)
        seeds = list(dict.fromkeys(seed for _, seed in configs))
        if len(configs) != len({case for case, _ in configs}) * len(seeds):
            raise UserError("A --case cannot set the seed. Pass --seeds.")
        self._search = RateSearch(options.rate_ratio, options.max_rates, seeds)
        self._tasks = {
            c: tasks.for_config(x) for (c, seed), x in configs.items() if seed == seeds[0]
        }
        first = next(iter(self._tasks.values())).config.train
        default = [first.batch_size * multiple for multiple in _BATCH_MULTIPLES]
        self._batches, self._metric = sorted(set(options.batches or default)), first.best_by
        self._examples = dict.fromkeys(
            self._tasks, 1
        )  # Of each config's own run, once it is known.
        for case, task in self._tasks.items():
            if task.config.train.best_by != self._metric:
                raise UserError("The cases have one target, so they need the same train.best_by.")
            if task.config.train.double_batch_at:
                raise UserError("Each run here has one batch size, so unset train.double_batch_at.")
            if not task.config.optimizer.learning_rate * task.config.optimizer.rate_factor:
                raise UserError("optimizer.learning_rate and rate_factor must be above 0.")
            for batch_size in self._batches:
                tasks.for_config(self._config(case, seeds[0], batch_size, 1.0))

    def run(self) -> ScalingResults:
        """Trains what no other process has claimed. Returns all processes' results so far."""
        for case, task in self._tasks.items():
            with hosts.synchronized():
                records = len(sources.open_train_and_val(task.data())["train"].summaries)
            train = task.config.train
            self._examples[case] = train.count_steps(records) * train.batch_size
        target = self._choose_target() if self._options.target is None else self._options.target

        def train_run(planned: PlannedRun) -> StoredResult | None:
            _log.info("Run %s, seed %d", *planned.key)
            return self._runner.run(planned)

        for batch_size in self._batches:
            for case in self._tasks:
                self._tune(case, batch_size, target, train_run)
                results = sweep.on_first_host(lambda: self._write_page(target))
        batches = [batch for case in results.cases for batch in case.batches]
        if all(x.tuning and x.best.run.status == "failed" for x in batches):
            raise UserError(f"No run of the experiment finished: {batches[0].best.run.error}")
        return results

    def _choose_target(self) -> float:
        """Trains the first case as it is configured, or waits for the process that does."""
        (case, seed), config = next(iter(self._configs.items()))
        _log.info("Training the config as it is, to choose the target. --target skips this.")
        planned = PlannedRun((f"{case},reference", seed), copy.deepcopy(config), _REFERENCE_POINTS)
        while not (stored := self._runner.run(planned)):
            time.sleep(_WAIT_SECONDS)
        if (run := stored.run).status != "finished":
            raise UserError(f"The run that chooses the target has {run.status}: {run.error}")
        if (best := max(scores[self._metric] for scores in run.curve.values())) <= 0:
            raise UserError(f"The config's own run scores {best:g}, so it gives no --target.")
        _log.info("Its best %s is %.2f.", self._metric, best)
        return round(_TARGET_SHARE * best, 2)

    def _tune(self, case: str, batch_size: int, target: float, get: GetResult) -> BatchResult:
        optimizer = self._tasks[case].config.optimizer

        def get_run(factor: float, seed: int, last_step: int) -> RateRun | None:
            factor = float(f"{factor * optimizer.rate_factor:.4g}")
            key = f"{case},batch_size={batch_size},rate_factor={factor:g}", seed
            goal = Goal(target, last_step, self._options.points)
            stored = get(PlannedRun(key, self._config(case, seed, batch_size, factor), goal))
            return RateRun(batch_size, factor, target, stored.run) if stored else None

        guess = (batch_size / optimizer.base_batch_size) ** self._options.start_power
        empty = BatchResult(batch_size, optimizer.learning_rate, ())
        return self._search.run(empty, guess, self._steps(case, batch_size), get_run)

    def _steps(self, case: str, batch_size: int) -> int:
        budget = self._options.budget or _BUDGET_MULTIPLE * self._examples[case]
        return math.ceil(budget / batch_size)

    def _config(self, case: str, seed: int, batch_size: int, rate_factor: float) -> ConfigDict:
        """The rate stays at its peak, so that a run's progress does not depend on its budget."""
        config, recipe = copy.deepcopy(self._configs[case, seed]), self._tasks[case].config
        warmup = recipe.optimizer.warmup_examples or recipe.optimizer.warmup * self._examples[case]
        with config.unlocked():
            config.train.update(batch_size=batch_size, steps=self._steps(case, batch_size))
            # Every batch size then sees the same examples in the same order.
            config.train.group_size = min(recipe.train.group_size, self._batches[0])
            config.optimizer.update(schedule="constant", cooldown=0.0, scaling="none")
            config.optimizer.update(warmup=0.0, warmup_examples=round(warmup))
            config.optimizer.rate_factor = rate_factor
        return config

    def _write_page(self, target: float) -> ScalingResults:
        with self._results.summarizing():
            cases = [
                CaseResult(
                    case, [self._tune(case, n, target, self._results.read) for n in self._batches]
                )
                for case in self._tasks
            ]
            options, kind = self._options, jax.devices()[0].device_kind
            results = ScalingResults(
                options.name, self._metric, target, kind, options.device_counts, cases
            )
            scaling_report.write(self._results.folder, results)
        return results
