"""The training loop, with its validation, logging and checkpoints."""

import contextlib
import functools
import logging
import math
import shlex
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
import optax

from omnistvg_jax.core import disks, hosts, progress
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import TerminatedError
from omnistvg_jax.formats.checkpoints import Checkpoints, CheckpointWriter
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import initial_weights
from omnistvg_jax.training import state as states
from omnistvg_jax.training.best_checkpoint import BestCheckpoint
from omnistvg_jax.training.forking import Fork
from omnistvg_jax.training.goal import Goal
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.logs import MetricWriter
from omnistvg_jax.training.memory import Hardware, MemoryStrategy, StepCandidate
from omnistvg_jax.training.memory_search import MemorySearch
from omnistvg_jax.training.meter import NonFiniteError, RunningTotals, TrainingMeter
from omnistvg_jax.training.nonfinite import StepRunner
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.predictor import SplitPredictor
from omnistvg_jax.training.profiler import Profiler
from omnistvg_jax.training.replay import save_failure
from omnistvg_jax.training.reuse import SharedPrograms
from omnistvg_jax.training.signals import SignalMonitor
from omnistvg_jax.training.step_statistics import StepStatistics
from omnistvg_jax.training.validation import Validator, Weights

_log = logging.getLogger(__name__)


class Trainer:
    _state: states.TrainState  # `_initialize` or `_restore` sets it, and each step replaces it.
    _frozen: Params

    def __init__(
        self,
        task: Task,
        workdir: Workdir,
        loader: Loader,
        val: Split | None,
        auto_fields: Collection[str],
        changed_at: int,
        programs: SharedPrograms,
        fork: Fork | None = None,
        goal: Goal | None = None,
    ) -> None:
        """`auto_fields` are the config fields that are "auto", which the memory search chooses.

        `changed_at` is the step after which the data or the code last changed, or -1. Checkpoints
        up to that step are kept, but only a later one can be the best. With `fork`, the workdir is
        new, and starts from that checkpoint.
        """
        self.task, self._model, self._config = task, task.model, task.config
        self._workdir, self._loader, self._val = workdir, loader, val
        self._auto_fields, self._changed_at, self._fork = auto_fields, changed_at, fork
        self._steps = task.config.train.count_steps(len(loader.split.summaries))
        self._stage = first = task.config.train.stages[0]
        scheduled = task.config.train.examples_after(self._steps) // first.batch_size
        self._optimizer = Optimizer.from_recipe(task.config, scheduled, first.batch_size)
        self._programs, self._goal = programs, goal
        self._steps = min(self._steps, goal.last_step) if goal else self._steps
        self._is_writer, self._data_digest = disks.is_writer(workdir.path), loader.split.digest()
        self._totals, self._best = RunningTotals(), BestCheckpoint()
        self._calibration: Calibration | None = None

    def run(self, check_lock: Callable[[], None], wandb: str | None, profile: int | None) -> None:
        """Trains to the last step, resuming from the latest readable checkpoint if there is one."""
        path, saved_steps = self._workdir.path, Checkpoints(self._workdir.checkpoints).steps()
        is_finished = max(saved_steps, default=0) >= self._steps
        # Flax traces the network to find its variables, and the model caches that in `init`.
        model = self._model
        vars(model)["init"] = self._programs.get("init", model, lambda: model.init)
        latest = self._fork.step if self._fork else max(saved_steps, default=0)
        self._build_step(latest, search=not is_finished)
        step = self._restore() if saved_steps or self._fork else self._initialize()
        if is_finished and step < self._steps:  # The last checkpoint was corrupt.
            self._build_step(step, search=True)
            step = self._restore()
        keep = self._config.train.keep_checkpoints
        self._checkpoints = CheckpointWriter(self._workdir.checkpoints, self._changed_at, keep)
        with contextlib.closing(self._checkpoints):
            if step >= self._steps or self._has_met_goal():
                _log.info("%s has already reached step %d.", path, step)
                return
            millions = (optax.tree.size(x) / 1e6 for x in (self._state.params, self._frozen))
            message = "Training %.3gM parameters (%.3gM more are frozen) on %s, from step %d."
            _log.info(message, *millions, self._devices, step)
            self._warn_of_waste()
            with hosts.synchronized():
                origin = self._fork.source.path if self._fork else None
                resumed = step if saved_steps or origin else None
                writer = MetricWriter(path, resumed, wandb, self._is_writer, origin)
            with writer:
                if self._fork:
                    self._save(step, writer, check_lock)
                elif not saved_steps and self._val and self._model.WORKS_UNTRAINED:
                    writer.write(0, self._validate(0, writer)[0])
                    self._save(0, writer, check_lock)
                monitor = SignalMonitor(self._config.train.checkpoint_minutes)
                profiler = Profiler(writer.events_folder, profile, range(step + 1, self._steps + 1))
                with monitor.catching(), profiler, self._suggesting_a_fork():
                    has_ended = False
                    while not has_ended:
                        self._grow_batch(step)
                        step, has_ended = self._train(step, writer, monitor, profiler, check_lock)
                    self._checkpoints.finish()
                if number := monitor.poll().signal:
                    cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
                    message = f"Saved step {step} on {cause}. Run the same command to resume."
                    raise TerminatedError(message, number)

    def _train(
        self,
        first: int,
        writer: MetricWriter,
        monitor: SignalMonitor,
        profiler: Profiler,
        check_lock: Callable[[], None],
    ) -> tuple[int, bool]:
        """Runs the steps after `first` until the batch grows, the run ends or a signal comes.

        Returns the last step, and whether training stops there.
        """
        config, loader, indices = self._config.train, self._loader, self._indices
        end = min([self._steps, *(x.first_step for x in config.stages if x.first_step > first)])
        meter = TrainingMeter(self._totals, loader.sampler, self._config, self._steps)
        run_step = StepRunner(
            self._train_step, loader, self._devices, indices, self._frozen, self._save_failure
        )
        statistics = StepStatistics(run_step, self._stage.batch_size, config.statistics_every)
        options = {"total": self._steps, "initial": first, "disable": not hosts.is_first()}
        with (
            contextlib.closing(loader.batches(first, end, indices)) as batches,
            progress.bar(None, "Training", unit="step", **options) as bar,
        ):
            for step in range(first + 1, end + 1):
                with profiler.step(step):
                    self._state, result, measured = statistics.run(self._state, step - 1, batches)
                meter.add(step, result, measured)
                if estimate := meter.estimate_finish(step, self._accumulate):
                    bar.clear()
                    _log.info(estimate)
                bar.update()
                is_last, is_best = step == self._steps, False
                validates = is_last or (self._goal or config).validates_after(step)
                logs = is_last or (validates and self._val) or step % config.log_every == 0
                scalars: dict[str, Any] = meter.take_means() if logs else {}
                if validates:
                    scores, is_best = self._validate(step, writer)
                    scalars |= scores
                    is_last = is_last or self._has_met_goal()
                if logs:
                    bar.set_postfix(loss=f"{scalars.get('loss', math.nan):.3f}", refresh=False)
                    writer.write(step, scalars)
                    meter.restart_clock()
                self._checkpoints.check()
                stop, is_due, can_afford = monitor.poll()
                is_due |= config.saves_after(step) and (can_afford or not config.may_skip_saves)
                keeps_best = is_best and not self._goal
                if is_last or keeps_best or stop or is_due:
                    with monitor.saving():
                        self._save(step, writer, check_lock)
                if stop or is_last:
                    return step, True
        return end, False

    def _grow_batch(self, step: int) -> None:
        """Builds the next stage's step if it is due, which may shard the arrays in another way."""
        if (stage := self._config.train.stage_after(step)) != self._stage:
            _log.info("From step %d, the batch size is %d.", step + 1, stage.batch_size)
            self._build_step(step, search=True)
            arrays = self._state, self._frozen
            self._state, self._frozen = jax.device_put(arrays, self._devices.shardings(arrays))
            self._warn_of_waste()

    def _has_met_goal(self) -> bool:
        return bool(self._goal and self._best.best and self._best.best["score"] >= self._goal.score)

    def _build_step(self, step: int, *, search: bool) -> None:
        """Builds the step that follows `step`. With `search`, it first finds how to fit it in."""
        config, shared = self._config, functools.partial(self._programs.get, model=self._model)
        if (stage := config.train.stage_after(step)) != self._stage:
            self._stage, self._optimizer = stage, self._optimizer.for_stage(stage)
            self._loader = Loader(self.task, self._loader.split, stage=stage)
        name = f"{stage} with auto {sorted(self._auto_fields) if search else []}"
        candidate = shared(name, build=lambda: self._choose_step(search))
        self._devices, self._train_step = candidate.devices, candidate.step
        self._train_step.start_run(config.seed, config.optimizer.rate_factor)
        self._accumulate = candidate.strategy.accumulate
        self._indices = self._devices.local_indices(stage.batch_size, self._accumulate)
        predictor = shared(
            f"predictor with fsdp={candidate.strategy.fsdp}",
            build=lambda: SplitPredictor(self.task, self._devices),
        )
        self._validator = Validator(
            self.task, self._train_step, predictor, self._indices, stage.batch_size
        )

    def _choose_step(self, search: bool) -> StepCandidate:
        config, loader = self._config, self._loader
        hardware, longest = Hardware.detect(), (loader.sampler.buckets[-1], loader.longest())
        fewest = loader.sampler.min_microbatches(len(hardware.devices))
        memory = MemorySearch(
            self._model, self._optimizer, hardware, self._auto_fields, *longest, fewest
        )
        strategy = MemoryStrategy.from_config(config)
        if search and self._auto_fields:
            strategy = memory.choose(self._workdir.path / "memory.json", self._is_writer)
        return memory.candidate(strategy)

    def _warn_of_waste(self) -> None:
        sampler, warmup = self._loader.sampler, self._optimizer.warmup_steps
        if sampler.mixes_lengths and (share := sampler.padding_share(self._accumulate)) > 1 / 3:
            _log.warning(
                "The batches mix lengths, and %.0f%% of their frames are padding. A higher "
                "train.accumulate or train.group_size pads less.",
                100 * share,
            )
        if warmup >= (steps := self._optimizer.steps):
            _log.warning("The warm-up takes %.0f steps, and the run has %d.", warmup, steps)

    def _initialize(self) -> int:
        """Creates the state of a new run, and returns its step, 0."""
        params = initial_weights.load(self._model, self._devices)
        trained, self._frozen = states.split_frozen(params, self._model)
        self._state = states.start(trained, self._optimizer, self._devices)
        return 0

    def _restore(self) -> int:
        """Loads the fork's checkpoint or else the latest readable one, and returns its step."""
        fork, (trained, frozen) = self._fork, states.shapes(self._model)
        checkpoints = Checkpoints((fork.source if fork else self._workdir).checkpoints)
        shapes = {"params": trained, "ema": trained, "frozen": frozen}
        shapes = self._devices.abstract(shapes | self._optimizer.shapes(trained))
        if fork:
            with hosts.synchronized():
                step, items = fork.step, checkpoints.restore(fork.step, **shapes)
        else:
            step, items = checkpoints.restore_latest(**shapes)
        params, ema, self._frozen = (items.pop(name) for name in ("params", "ema", "frozen"))
        self._state = states.TrainState(self._devices.put(np.int32(step)), params, ema, items)
        metadata = checkpoints.about(step)
        best, start = checkpoints.best(step), metadata.get("start")
        if best and 0 < best["step"] <= self._changed_at:
            best = start and {"step": 0, "score": start["score"]}
        # A fork has none of the earlier checkpoints, so its best one is among its own.
        self._best = BestCheckpoint() if fork else BestCheckpoint(best, start)
        if stored := metadata.get("calibration"):
            self._calibration = Calibration.read(stored, "calibration")
        self._totals = RunningTotals(**metadata.get("tally", {}) | ({"streak": []} if fork else {}))
        return step

    def _save(self, step: int, writer: MetricWriter, check_lock: Callable[[], None]) -> None:
        with hosts.synchronized():
            check_lock()
        writer.flush()
        items = states.checkpoint_items(self._state, self._frozen)
        calibration = self._calibration and asdict(self._calibration)
        # "tally" is the stored name of the running totals.
        metadata = {"data": self._data_digest, "tally": asdict(self._totals), **asdict(self._best)}
        self._checkpoints.save(step, items, metadata | {"calibration": calibration})

    def _save_failure(self, step: int, params: Params, videos: Sequence[int], cause: str) -> None:
        self._checkpoints.finish()  # Two writers must not wait for the other hosts at once.
        save_failure(self._workdir, self._loader, self._accumulate, step, params, videos, cause)

    @contextlib.contextmanager
    def _suggesting_a_fork(self) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            self._checkpoints.finish()
            advice = "Use another --workdir."
            if steps := self._checkpoints.steps():
                advice = (
                    f"To go on from step {steps[-1]} with your changes, pass another --workdir and "
                    f"--fork={shlex.quote(str(self._workdir.checkpoints / str(steps[-1])))}."
                )
            raise NonFiniteError(f"{error}\n{advice}") from None

    def _validate(self, step: int, writer: MetricWriter) -> tuple[dict[str, Any], bool]:
        """Draws predictions. Returns any validation scores, and whether this step is the best."""
        state, validator, train = self._state, self._validator, self._loader.split
        trained = state.ema if self._config.inference.use_ema else state.params
        weights = Weights(trained, self._frozen | state.model_state, state.step)
        if not (val := self._val):
            calibration = self._model.calibration()
            if calibration and step == self._steps:
                calibration = validator.calibrate_on_training_videos(weights, train)
                self._calibration = calibration
            writer.write_images(step, validator.drawings(weights, train, None, calibration))
            return {}, False
        predictions, self._calibration = validator.predict(weights, val)
        evaluation = self.task.evaluate(val, predictions)
        score = (scores := evaluation.headline)[self._config.train.best_by]
        is_best = self._best.update(step, score, self.task.scores_by_record(evaluation))
        if not self._goal:
            writer.write_images(step, validator.drawings(weights, val, predictions, None))
            scores = scores | validator.losses(weights, val)
        return {f"val/{name}": value for name, value in scores.items()}, is_best
