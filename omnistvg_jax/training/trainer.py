"""The training loop, with its validation, logging and checkpoints."""

import contextlib
import logging
import math
import signal
from collections.abc import Callable, Collection
from dataclasses import asdict

import jax
import numpy as np
import optax

from omnistvg_jax.core import disks, hosts, progress
from omnistvg_jax.core.errors import TerminatedError
from omnistvg_jax.formats.checkpoints import Checkpoints, CheckpointWriter
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.formats.workdir import Workdir, parse_init_from
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import state as states
from omnistvg_jax.training.best_checkpoint import BestCheckpoint
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.logs import MetricWriter
from omnistvg_jax.training.memory import Hardware, MemoryStrategy
from omnistvg_jax.training.memory_search import MemorySearch
from omnistvg_jax.training.meter import RunningTotals, TrainingMeter
from omnistvg_jax.training.nonfinite import StepRunner
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.predictor import SplitPredictor
from omnistvg_jax.training.signals import SignalMonitor

_log = logging.getLogger(__name__)
_STATE_ITEMS = "params", "ema", "moment1", "moment2"  # Their names in a checkpoint.
_CALIBRATION_RECORDS = 500  # Without a validation split, this many training records are used.


class Trainer:
    _state: states.TrainState  # `_initialize` or `_restore` sets it, and each step replaces it.

    def __init__(
        self,
        task: Task,
        workdir: Workdir,
        loader: Loader,
        val: Split | None,
        auto_fields: Collection[str],
        changed_at: int,
    ) -> None:
        """`auto_fields` are the config fields that are "auto", which the memory search chooses.

        `changed_at` is the step after which the data or the code last changed, or -1. Checkpoints
        up to that step are kept, but only a later one can be the best.
        """
        self.task, self._model, self._config = task, task.model, task.config
        self._workdir, self._loader, self._val = workdir, loader, val
        self._auto_fields, self._changed_at = auto_fields, changed_at
        self._steps = task.config.train.count_steps(len(loader.split.summaries))
        self._is_writer, self._data_digest = disks.is_writer(workdir.path), loader.split.digest()
        self._totals, self._best = RunningTotals(), BestCheckpoint()
        self._calibration: dict[str, float] | None = None

    def run(self, check_lock: Callable[[], None], wandb: str | None = None) -> None:
        """Trains to the last step, resuming from the latest readable checkpoint if there is one."""
        path, saved_steps = self._workdir.path, Checkpoints(self._workdir.checkpoints).steps()
        is_finished = max(saved_steps, default=0) >= self._steps
        self._build_step(search=not is_finished)
        step = self._restore() if saved_steps else self._initialize()
        if is_finished and step < self._steps:  # The last checkpoint was corrupt.
            self._build_step(search=True)
            step = self._restore()
        self._checkpoints = CheckpointWriter(self._workdir.checkpoints, self._changed_at)
        with contextlib.closing(self._checkpoints):
            if step >= self._steps:
                _log.info("%s has already reached step %d.", path, step)
                return
            millions = (optax.tree.size(x) / 1e6 for x in (self._state.params, self._frozen))
            message = "Training %.1fM parameters (%.1fM more are frozen) on %s, from step %d."
            _log.info(message, *millions, self._devices, step)
            with hosts.synchronized():
                writer = MetricWriter(path, step if saved_steps else None, wandb, self._is_writer)
            with writer:
                if not saved_steps and self._val and self._model.WORKS_UNTRAINED:
                    writer.write(0, self._validate(0, self._val)[0])
                    self._save(0, writer, check_lock)
                monitor = SignalMonitor(self._config.train.checkpoint_minutes)
                with monitor.catching():
                    step = self._train(step, writer, monitor, check_lock)
                    self._checkpoints.finish()
                if number := monitor.poll()[0]:
                    cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
                    message = f"Saved step {step} on {cause}. Run the same command to resume."
                    raise TerminatedError(message, number)

    def _train(
        self,
        first: int,
        writer: MetricWriter,
        monitor: SignalMonitor,
        check_lock: Callable[[], None],
    ) -> int:
        """Runs the steps after `first` until the end or a signal, and returns the last one."""
        config, loader = self._config.train, self._loader
        meter = TrainingMeter(self._totals, loader.sampler, self._config, self._steps)
        indices = self._devices.batch_indices(config.batch_size, self._accumulate)
        indices = np.split(indices, jax.process_count(), axis=1)[jax.process_index()]
        run_step = StepRunner(self._train_step, loader, self._devices, indices, self._frozen)
        options = {"total": self._steps, "initial": first, "disable": not hosts.is_first()}
        with (
            contextlib.closing(loader.batches(first, self._steps, indices)) as batches,
            progress.bar(None, "Training", unit="step", **options) as bar,
        ):
            for step in range(first + 1, self._steps + 1):
                self._state, result = run_step(self._state, step - 1, batches)
                meter.add(step, result)
                if estimate := meter.estimate_finish(step):
                    bar.clear()
                    _log.info(estimate)
                bar.update()
                is_last, is_best = step == self._steps, False
                val = self._val if is_last or step % config.eval_every == 0 else None
                if is_last or val or step % config.log_every == 0:
                    scalars = meter.take_means()
                    if val:
                        scores, is_best = self._validate(step, val)
                        scalars |= scores
                    elif is_last and self._model.calibration():
                        records = loader.split.summaries
                        stride = math.ceil(len(records) / _CALIBRATION_RECORDS)
                        self._calibrate(loader.split.subset(records[::stride], skipped={}))
                    bar.set_postfix(loss=f"{scalars.get('loss', math.nan):.3f}", refresh=False)
                    writer.write(step, scalars)
                    meter.restart_clock()
                self._checkpoints.check()
                stop, is_due = monitor.poll()
                if is_last or is_best or stop or is_due or step % config.checkpoint_every == 0:
                    self._save(step, writer, check_lock)
                    monitor.restart_clock()
                if stop:
                    break
        return step

    def _build_step(self, *, search: bool) -> None:
        """Builds the training step. With `search`, it first finds how to fit it into memory."""
        config, loader = self._config, self._loader
        optimizer = Optimizer(config.optimizer, self._steps, config.train.batch_size)
        hardware, longest = Hardware.detect(), (loader.sampler.buckets[-1], loader.longest())
        memory = MemorySearch(self._model, optimizer, hardware, self._auto_fields, *longest)
        strategy = MemoryStrategy.from_config(config)
        if search and self._auto_fields:
            strategy = memory.choose(self._workdir.path / "memory.json", self._is_writer)
        candidate, self._accumulate = memory.candidate(strategy), strategy.accumulate
        self._devices, self._train_step = candidate.devices, candidate.step
        self._predictor = SplitPredictor(self.task, self._devices)

    def _initialize(self) -> int:
        """Creates the state of a new run, and returns its step, 0."""
        config, model, devices = self._config, self._model, self._devices
        if config.init_from:
            source, checkpoint = parse_init_from(config.init_from)
            step, params = source.read_weights(checkpoint, devices.abstract(model.shapes), config)
            _log.info("Starting from the weights of %s at step %d.", source.path, step)
        else:
            # We initialise on the CPU, so that no accelerator ever holds more than its shards.
            with hosts.synchronized(), jax.default_device(jax.local_devices(backend="cpu")[0]):
                params = model.init(config.seed) | model.pretrained()
            params = devices.put(params)
        trained, self._frozen = states.split_frozen(params, model)
        self._state = states.start(trained, devices)
        return 0

    def _restore(self) -> int:
        """Loads the latest readable checkpoint, and returns its step."""
        checkpoints = Checkpoints(self._workdir.checkpoints)
        trained, frozen = self._devices.abstract(states.shapes(self._model))
        shapes = dict.fromkeys(_STATE_ITEMS, trained)
        step, items = checkpoints.restore_latest(frozen=frozen, **shapes)
        counter, moments = self._devices.put(np.int32(step)), (items["moment1"], items["moment2"])
        self._state = states.TrainState(counter, items["params"], items["ema"], moments)
        self._frozen, metadata = items["frozen"], checkpoints.about(step)
        best, start = checkpoints.best(step), metadata.get("start")
        if best and 0 < best["step"] <= self._changed_at:
            best = start and {"step": 0, "score": start["score"]}
        self._best, self._calibration = BestCheckpoint(best, start), metadata.get("calibration")
        self._totals = RunningTotals(**metadata.get("tally", {}))
        return step

    def _save(self, step: int, writer: MetricWriter, check_lock: Callable[[], None]) -> None:
        with hosts.synchronized():
            check_lock()
        writer.flush()
        state = self._state
        items = dict(zip(_STATE_ITEMS, (state.params, state.ema, *state.moments), strict=True))
        items["frozen"] = self._frozen | state.model_state
        # "tally" is the stored name of the running totals.
        metadata = {"data": self._data_digest, "tally": asdict(self._totals), **asdict(self._best)}
        self._checkpoints.save(step, items, metadata | {"calibration": self._calibration})

    def _validate(self, step: int, val: Split) -> tuple[dict[str, float], bool]:
        """Returns the validation scores, and whether this step is now the best."""
        evaluation = self.task.score(val, self._calibrate(val))
        score = evaluation.headline[self._config.train.best_by]
        is_best = self._best.update(step, score, self.task.scores_by_record(evaluation))
        return {f"val/{name}": value for name, value in evaluation.headline.items()}, is_best

    def _calibrate(self, split: Split) -> dict[str, Grounding]:
        """Fits the model's score calibration, if any, and returns the calibrated predictions."""
        params = self._state.ema if self._config.inference.use_ema else self._state.params
        predictions = self._predictor(params | self._frozen | self._state.model_state, split)
        if not (prior := self._model.calibration()):
            return predictions
        calibration = prior.fitted(self.task.ground_truth(split), predictions)
        self._calibration = asdict(calibration)
        return {key: calibration(prediction) for key, prediction in predictions.items()}
