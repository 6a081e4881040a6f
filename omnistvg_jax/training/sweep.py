"""Trains one run for every combination of config overrides and seeds."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import statistics
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from omnistvg_jax import settings, tasks
from omnistvg_jax.core import code_copies, hosts, storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import TerminatedError, UserError, first_line
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.models import registry
from omnistvg_jax.pipelines import sources
from omnistvg_jax.report.history import read_history
from omnistvg_jax.report.sweep import SweepRun
from omnistvg_jax.training import workdir_lock
from omnistvg_jax.training.evaluation import EvaluationJob
from omnistvg_jax.training.goal import Goal
from omnistvg_jax.training.meter import NonFiniteError
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.predictor import SplitPredictor
from omnistvg_jax.training.run import OtherRunError, TrainOptions, train
from omnistvg_jax.training.step_statistics import SQUARED_GRADIENT, VARIANCE
from omnistvg_jax.training.sweep_results import PlannedRun, RunKey, StoredResult, SweepResults

_log = logging.getLogger(__name__)
_MAX_RUNS = 1000
_SUMMARIZED: dict[str, Callable[[list[float]], float]] = {
    VARIANCE: statistics.mean,
    SQUARED_GRADIENT: statistics.mean,
    "videos_per_second": statistics.median,
}
T = TypeVar("T")
Axis = list[tuple[str, dict[str, str]]]  # The name and the overrides of each alternative.
Configs = dict[RunKey, ConfigDict]


def plan(
    name: str, overrides: dict[str, str], axes: list[Axis], seeds: list[int] | None
) -> Configs:
    """Builds and checks every run's config, so that a mistake is found before the first trains."""
    configs = {}
    for choices, seed in ((c, seed) for c in itertools.product(*axes) for seed in seeds or [0]):
        case, config = ",".join(label for label, _ in choices) or "default", settings.load(name)
        for fields in (overrides, *(fields for _, fields in choices)):
            settings.override(config, fields)
        config.seed = seed if seeds else config.seed
        registry.check_fields(config)
        Optimizer.from_recipe((task := tasks.for_config(config)).config, 1, 1)
        sources.check_present(data := task.data(), "train")
        if not sources.holdout_fraction(data) and "val" not in sources.split_names(data):
            raise UserError("A sweep needs a validation split: set data.val_fraction, say to 0.1.")
        if (case, config.seed) in configs:
            raise UserError(f"The run {case!r} with seed {config.seed} is listed twice.")
        configs[case, config.seed] = config
        if len(configs) > _MAX_RUNS:
            raise UserError(f"A sweep may have at most {_MAX_RUNS} runs.")
    return configs


def run(configs: Configs, folder: storage.Path, points: int, wandb: str | None) -> list[SweepRun]:
    """Trains each run that no other process has claimed, with `points` validations.

    Returns:
        The results so far of all processes, including those of failed runs.
    """
    runner = Runner(results := SweepResults(folder), wandb)
    planned = [PlannedRun(key, config, points) for key, config in configs.items()]
    at_start = on_first_host(lambda: {p.key: x.time for p in planned if (x := results.read(p))})
    write_table = functools.partial(on_first_host, lambda: results.write_table(planned))
    for number, one in enumerate(planned, 1):
        _log.info("Run %d of %d: %s, seed %d", number, len(configs), *one.key)
        stored = runner.run(one, known_time=at_start.get(one.key, 0.0))
        if stored and stored.time != at_start.get(one.key):
            write_table()
    runs = write_table()
    if len(runs) < len(configs):
        _log.info("Runs that other processes are still training: %d.", len(configs) - len(runs))
    elif all(run.status != "finished" for run in runs):
        raise UserError(f"No run of the sweep finished. The first, {runs[0].case}: {runs[0].error}")
    return runs


class Runner:
    """Trains runs one after another, in a folder that other processes may share."""

    def __init__(self, results: SweepResults, wandb: str | None) -> None:
        self._results, self._options = results, TrainOptions(wandb)

    def run(self, planned: PlannedRun, known_time: float | None = None) -> StoredResult | None:
        """Returns the run's result, or None if another process is training it.

        With `known_time`, a result of any other time is taken as another process's, and is kept
        even if it is a failure.
        """
        results, workdir = self._results, self._results.workdir(planned.key)
        read = functools.partial(on_first_host, lambda: results.read(planned))
        with _claim(workdir) as is_ours:
            if not is_ours:
                _log.info("Another process has claimed it.")
                return None
            if (stored := read()) and known_time not in (None, stored.time):
                _log.info("Another process has run it.")
                return stored
            # A divergence would only happen again, but any other failure may have been mended.
            done_with = stored.inputs if stored and stored.run.status != "failed" else None
            attempt = _Attempt(planned.key, planned.config, workdir)
            outcome = attempt.run(planned.validations, self._options, done_with)
            with hosts.synchronized():
                if outcome and hosts.is_first():
                    results.save(planned, outcome, attempt.inputs)
        if outcome and outcome.status != "finished":
            gc.collect()  # The traceback's cycles would keep the run's arrays on the devices.
        return read() if outcome or attempt.inputs == done_with else None


@dataclasses.dataclass
class _Attempt:
    key: RunKey
    config: ConfigDict
    workdir: Workdir
    inputs: str = ""  # The digest of the data and the user's code, once they have been opened.

    def run(
        self, validations: int | Goal, options: TrainOptions, done_with: str | None
    ) -> SweepRun | None:
        """Returns None if `inputs` turn out to equal `done_with`, or the workdir is in use."""
        try:
            steps = self._open_inputs()
            if self.inputs == done_with:
                _log.info("It already has its result.")
                return None
            if isinstance(validations, Goal):
                return self._train_and_score(dataclasses.replace(options, goal=validations))
            self.config.train.eval_every = -(-steps // validations)
            return self._train_and_score(options)
        except NonFiniteError as error:
            _log.warning("The run has diverged: %s", error)
            return self._result({}, {}, status="diverged", error=first_line(error))
        except Exception as error:
            # Hosts that do not know of the error could not go on to the next run together.
            is_shared = jax.process_count() == 1 or getattr(error, "known_to_all_hosts", False)
            if isinstance(error, TerminatedError) or not is_shared:
                raise
            if any(hosts.gather(isinstance(error, OtherRunError))):
                raise  # The command is at fault, and the earlier sweep's results must stay.
            if isinstance(error, workdir_lock.LockedError):
                _log.warning("%s", error)
                return None
            _log.warning("The run has failed: %s", error, exc_info=not isinstance(error, UserError))
            metric = self.config.train.best_by
            return SweepRun(*self.key, metric, {}, {}, {}, "failed", first_line(error))

    def _open_inputs(self) -> int:
        """Prepares the data, sets `inputs`, and returns the number of steps."""
        with hosts.synchronized():
            task = tasks.for_config(self.config)
            splits = sources.open_train_and_val(task.data())
            code = code_copies.collect_sources(task.config.code)
            data = {name: split.fingerprint() for name, split in splits.items()}
        digest = storage.digest([data, sorted(source.digest for source in code.values())])
        self.inputs = hosts.gather(digest)[0]
        return task.config.train.count_steps(len(splits["train"].summaries))

    def _train_and_score(self, options: TrainOptions) -> SweepRun:
        """Ends the run with the swapped-sentence control."""
        task = train(self.config, self.workdir, options)
        job = EvaluationJob(self.workdir, task, "val", "latest", swap=True, long_videos="thin")
        predictor = options.programs.get(
            "control", task.model, lambda: SplitPredictor(task, Devices())
        )
        _, metadata, control = job.score(predictor)
        return self._result(control.headline, metadata["trained"])

    def _result(self, swapped: dict[str, Any], trained: dict[str, Any], **failure: Any) -> SweepRun:
        train = tasks.for_config(self.config).config.train
        metric, curve = train.best_by, {}
        for row in (history := read_history(self.workdir.path)):
            if f"val/{metric}" in row:
                examples = train.examples_after(int(row["step"]))
                curve[examples] = {name: row.get(f"val/{name}") for name in swapped or [metric]}
        # The first steps compile, and their gradients can be a hundred times the later ones.
        late = [row for row in history if 2 * row["step"] > history[-1]["step"]]
        logged = {name: [row[name] for row in late if name in row] for name in _SUMMARIZED}
        means = {
            name: float(_SUMMARIZED[name](values)) for name, values in logged.items() if values
        }
        means["devices"] = jax.device_count()
        return SweepRun(*self.key, metric, curve, swapped, trained, averages=means, **failure)


@contextlib.contextmanager
def _claim(workdir: Workdir) -> Iterator[bool]:
    """Tells whether this job has the run to itself, until its result is stored."""
    with contextlib.ExitStack() as stack:

        def acquire() -> bool:
            with contextlib.suppress(workdir_lock.LockedError):
                stack.enter_context(workdir_lock.hold(workdir.path, ".claim.json"))
                return True
            return False

        yield on_first_host(acquire)


def on_first_host(function: Callable[[], T]) -> T:
    """Returns the result on every host, since hosts need not share a disk."""
    with hosts.synchronized():
        result: Any = function() if hosts.is_first() else None
    return hosts.gather(result)[0]
