"""The training loop."""

import contextlib
import logging
import math
import signal
from collections.abc import Callable, Collection
from dataclasses import asdict

import jax
import numpy as np

from omnistvg_jax.core import disks, hosts, progress
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import TerminatedError
from omnistvg_jax.formats.checkpoints import Checkpoints, CheckpointWriter
from omnistvg_jax.formats.workdir import Workdir, parse_init_from
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.training import memory_search, signals
from omnistvg_jax.training import state as states
from omnistvg_jax.training.best_checkpoint import BestCheckpoint
from omnistvg_jax.training.evaluator import Evaluator
from omnistvg_jax.training.forecast import Forecast
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.logs import MetricWriter
from omnistvg_jax.training.memory import Hardware, MemoryStrategy
from omnistvg_jax.training.meter import RunningTotals, TrainingMeter
from omnistvg_jax.training.nonfinite import StepRunner
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.state import TrainState

_log = logging.getLogger(__name__)
_ITEMS = "params", "ema", "moment1", "moment2"
_CALIBRATION_RECORDS = 500


class Trainer:
    def __init__(
        self,
        task: Task,
        workdir: Workdir,
        loader: Loader,
        val: Split | None,
        automatic: Collection[str],
        changed_at: int,
    ) -> None:
        """`automatic` names the fields that it has to choose.

        If the data or the code changed after the step `changed_at`, only a later one can be the
        best, and the checkpoints up to it are kept.
        """
        self._model, self._config, self._workdir = task.model, (config := task.config), workdir
        self._loader, self._val, self._automatic = loader, val, automatic
        self._steps = config.train.count_steps(len(loader.split.summaries))
        self._data, self._tally = loader.split.digest(), RunningTotals()
        self._changed_at = changed_at
        self._calibration: dict[str, float] | None = None
        self._task, self._choice, self._writes = (
            task,
            BestCheckpoint(),
            disks.is_writer(workdir.path),
        )

    def run(self, check_owner: Callable[[], None], wandb: str | None = None) -> None:
        """Trains to the last step, from the latest whole checkpoint if there is one."""
        saved = Checkpoints(self._workdir.checkpoints).steps()
        self._fit(search=max(saved, default=0) < self._steps)
        first, restored = self._restore() if saved else (0, None)
        if first < self._steps <= max(saved, default=0):  # The last checkpoint was damaged.
            self._fit(search=True)
            first, restored = self._restore()
        watch = signals.SignalMonitor(self._devices, self._config.train.checkpoint_minutes)
        with contextlib.ExitStack() as stack:
            checkpoints = CheckpointWriter(self._workdir.checkpoints, self._changed_at)
            stack.callback(checkpoints.close)
            if first >= self._steps:
                _log.info("%s has already reached step %d.", self._workdir.path, first)
                return
            state, frozen = restored or self._start()
            trained, kept = (sum(x.size for x in p.values()) / 1e6 for p in (state.params, frozen))
            counts = f"{trained:.1f}M parameters ({kept:.1f}M more are frozen)"
            _log.info("Training %s on %s, from step %d.", counts, self._devices, first)
            with hosts.synchronized():
                logs = MetricWriter(
                    self._workdir.path, first if restored else None, wandb, self._writes
                )
            stack.enter_context(logs)

            def save(step: int, state: TrainState) -> None:
                with hosts.synchronized():
                    check_owner()
                logs.flush()
                about = {
                    "data": self._data,
                    "tally": asdict(self._tally),
                    "calibration": self._calibration,
                }
                arrays = state.params, state.ema, *state.moments
                items = dict(zip(_ITEMS, arrays, strict=True))
                items["frozen"] = frozen | state.model_state
                checkpoints.save(step, items, about | asdict(self._choice))
                watch.restart_clock()

            if not restored and self._val and self._model.WORKS_UNTRAINED:
                logs.write(0, self._validate(0, state, frozen, self._val)[0])
                save(0, state)
            with watch.catching():
                last, number = self._loop(
                    state, frozen, first, logs, watch, checkpoints.check, save
                )
                checkpoints.finish()
            if number := number or watch.pending():
                cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
                notice = f"Saved step {last} on {cause}. The same command continues."
                raise TerminatedError(notice, number)

    def _fit(self, *, search: bool) -> None:
        """Settles how the step is shared among the devices. A finished run needs no search."""
        config, loader = self._config, self._loader
        optimizer = Optimizer(config.optimizer, self._steps, config.train.batch_size)
        longest = loader.sampler.buckets[-1], loader.longest()
        found = memory_search.MemorySearch(
            self._model, optimizer, Hardware.detect(), self._automatic, *longest
        )
        if search and self._automatic:
            program = memory_search.choose(found, self._workdir.path / "memory.json", self._writes)
        else:
            program = found.candidate(MemoryStrategy.from_config(config))
        self._devices, self._step = program.devices, program.step
        self._accumulate = program.strategy.accumulate
        self._evaluator = Evaluator(self._task, self._devices)

    def _start(self) -> tuple[TrainState, Params]:
        config, devices = self._config, self._devices
        if config.init_from:
            workdir, name = parse_init_from(config.init_from)
            shapes = devices.abstract(self._model.shapes)
            step, params = workdir.read_weights(name, shapes, config)
            _log.info("Starting from the weights of %s at step %d.", workdir.path, step)
        else:
            # On the host, so that no accelerator ever holds more than its shards.
            with hosts.synchronized(), jax.default_device(jax.local_devices(backend="cpu")[0]):
                params = self._model.init(config.seed) | self._model.pretrained()
            params = devices.put(params)
        trained, frozen = states.split_frozen(params, self._model)
        return states.start(trained, devices), frozen

    def _restore(self) -> tuple[int, tuple[TrainState, Params]]:
        checkpoints = Checkpoints(self._workdir.checkpoints)
        trained, frozen = self._devices.abstract(states.shapes(self._model))
        like_trained = dict.fromkeys(_ITEMS, trained)
        step, items = checkpoints.restore_latest(frozen=frozen, **like_trained)
        about = checkpoints.about(step)
        best, start = checkpoints.best(step), about.get("start")
        if best and 0 < best["step"] <= self._changed_at:
            best = start and {"step": 0, "score": start["score"]}
        self._choice, self._calibration = BestCheckpoint(best, start), about.get("calibration")
        self._tally = RunningTotals(**about.get("tally", {}))
        count, moments = self._devices.put(np.int32(step)), (items["moment1"], items["moment2"])
        return step, (TrainState(count, items["params"], items["ema"], moments), items["frozen"])

    def _loop(
        self,
        state: TrainState,
        frozen: Params,
        first: int,
        logs: MetricWriter,
        watch: signals.SignalMonitor,
        check_saved: Callable[[], None],
        save: Callable[[int, TrainState], None],
    ) -> tuple[int, int]:
        """Returns the step that was reached, and the signal that stopped it there or 0."""
        train, quiet = self._config.train, not hosts.is_first()
        meter = TrainingMeter(self._tally, self._loader.videos_of, self._config, self._steps)
        forecast = Forecast(self._loader.sampler, self._steps)
        places = self._devices.batch_indices(train.batch_size, self._accumulate)
        own = np.split(places, jax.process_count(), axis=1)[jax.process_index()]
        stepper = StepRunner(self._step, self._loader, self._devices, own, frozen)
        with (
            contextlib.closing(self._loader.batches(first, self._steps, own)) as stream,
            progress.bar(
                None, "Training", total=self._steps, unit="step", initial=first, disable=quiet
            ) as bar,
        ):
            for step in range(first + 1, self._steps + 1):
                state, outcome = stepper(state, step - 1, stream)
                meter.add(step, outcome)
                if finishing := forecast.note(step):
                    bar.clear()
                    _log.info(finishing)
                bar.update()
                last, is_best = step == self._steps, False
                val = self._val if last or step % train.eval_every == 0 else None
                if last or val or step % train.log_every == 0:
                    row = meter.take_means()
                    if val:
                        scores, is_best = self._validate(step, state, frozen, val)
                        row |= scores
                    elif last and self._model.calibration():
                        self._calibrate(state, frozen, self._training_sample())
                    bar.set_postfix(loss=f"{row.get('loss', math.nan):.3f}", refresh=False)
                    logs.write(step, row)
                    meter.restart_clock()
                check_saved()
                stop, due = watch.poll()
                if last or is_best or stop or due or step % train.checkpoint_every == 0:
                    save(step, state)
                if stop:
                    return step, stop
        return self._steps, 0

    def _validate(
        self, step: int, state: TrainState, frozen: Params, val: Split
    ) -> tuple[dict[str, float], bool]:
        """Also tells whether this step is now the best."""
        scores = (evaluation := self._calibrate(state, frozen, val)).headline
        each = self._task.scores_by_record(evaluation)
        is_best = self._choice.offer(step, scores[self._config.train.best_by], each)
        return {f"val/{name}": value for name, value in scores.items()}, is_best

    def _calibrate(self, state: TrainState, frozen: Params, split: Split) -> Evaluation:
        params = (state.ema if self._config.inference.use_ema else state.params) | frozen
        params |= state.model_state
        evaluation, calibration = self._evaluator.calibrate(params, split)
        self._calibration = asdict(calibration) if calibration else None
        return evaluation

    def _training_sample(self) -> Split:
        """Stands in for the validation split of a run that has none."""
        summaries = (split := self._loader.split).summaries
        return split.subset(summaries[:: -(-len(summaries) // _CALIBRATION_RECORDS)], skipped={})
