"""The training loop."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import progress
from omnistvg_jax.errors import TerminatedError
from omnistvg_jax.splits import Split
from omnistvg_jax.structs import Params
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import hosts
from omnistvg_jax.training import state as states
from omnistvg_jax.training.checkpoints import Checkpoints, CheckpointWriter
from omnistvg_jax.training.devices import Devices
from omnistvg_jax.training.evaluator import Evaluator
from omnistvg_jax.training.logs import Logs
from omnistvg_jax.training.meter import Meter
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.workdir import Workdir, origin

if TYPE_CHECKING:
    from omnistvg_jax.pipelines.loader import Loader

_log = logging.getLogger(__name__)


def count_steps(train: ConfigDict, videos: int) -> int:
    return train.steps or math.ceil(train.epochs * videos / train.batch_size)


class Trainer:
    def __init__(
        self, task: Task, config: ConfigDict, workdir: Workdir, loader: "Loader", val: Split | None
    ) -> None:
        self._task, self._config, self._workdir = task, config, workdir
        self._loader, self._val = loader, val
        self._steps = count_steps(config.train, len(loader.split.summaries))
        self._devices = Devices(fsdp=config.parallel.fsdp)
        self._shapes = self._devices.abstract(states.shapes(task, config))
        optimizer = Optimizer(config.optimizer, self._steps, config.train.batch_size)
        self._step = TrainStep(task, optimizer, config, self._devices)
        self._evaluator = Evaluator(task, config.inference.videos_per_device, self._devices)
        self._about: dict[str, Any] = {"data": loader.split.digest(), "best": None, "tally": {}}

    def run(self, check_owner: Callable[[], None]) -> None:
        """Trains to the last step, from the latest whole checkpoint if there is one."""
        first, restored = self._restore() if self._workdir.has_checkpoint() else (0, None)
        with contextlib.closing(CheckpointWriter(self._workdir.checkpoints)) as checkpoints:
            if first >= self._steps:
                _log.info("%s has already reached step %d.", self._workdir.path, first)
                return
            state, frozen = restored or self._start()
            _log.info(
                "Training %.1fM parameters (%.1fM more are frozen) on %s, from step %d.",
                *(sum(value.size for value in p.values()) / 1e6 for p in (state.params, frozen)),
                self._devices,
                first,
            )
            with contextlib.closing(Logs(self._workdir.path, first)) as logs:
                last = self._loop(state, frozen, first, logs, checkpoints, check_owner)
        if last < self._steps:
            raise TerminatedError(f"Saved step {last} on SIGTERM. The same command continues.")

    def _start(self) -> tuple[TrainState, Params]:
        config, devices = self._config, self._devices
        if config.init_from:
            workdir, name = origin(config.init_from)
            step, params = workdir.read_weights(name, *self._shapes, ema=config.inference.use_ema)
            _log.info("Starting from the weights of %s at step %d.", workdir.path, step)
        else:
            # On the host, so that no accelerator ever holds more than its shards.
            with hosts.together(), jax.default_device(jax.local_devices(backend="cpu")[0]):
                params = self._task.init(states.root_key(config.seed))
                params |= self._task.pretrained(params)
            params = devices.put(params)
        trained, frozen = states.separate(params, self._task, config)
        return states.start_sharded(trained, devices), frozen

    def _restore(self) -> tuple[int, tuple[TrainState, Params]]:
        checkpoints, (trained, frozen) = Checkpoints(self._workdir.checkpoints), self._shapes
        like_trained = dict.fromkeys(("params", "ema", "moment1", "moment2"), trained)
        step, items = checkpoints.restore_latest(frozen=frozen, **like_trained)
        about = checkpoints.about(step)
        if step < self._steps and about.get("data", self._about["data"]) != self._about["data"]:
            _log.warning("The training data has changed since step %d, and so has its order.", step)
        self._about.update(best=checkpoints.best(step), tally=about.get("tally", {}))
        count, moments = self._devices.put(np.int32(step)), (items["moment1"], items["moment2"])
        return step, (TrainState(count, items["params"], items["ema"], moments), items["frozen"])

    def _loop(
        self,
        state: TrainState,
        frozen: Params,
        first: int,
        logs: Logs,
        checkpoints: CheckpointWriter,
        check_owner: Callable[[], None],
    ) -> int:
        """Returns the step that was reached."""
        train, quiet = self._config.train, not hosts.is_first()
        meter = Meter(self._about["tally"], self._loader.videos_of, train.max_skipped)
        places = self._devices.places(train.batch_size, train.accumulate)
        own = np.split(places, jax.process_count(), axis=1)[jax.process_index()]
        with (
            contextlib.closing(self._loader.batches(first, self._steps, own)) as stream,
            progress.bar(
                None, "Training", total=self._steps, unit="step", initial=first, disable=quiet
            ) as bar,
            hosts.termination() as must_stop,
        ):
            for step, parts in enumerate(stream, first + 1):
                state, report = self._step(state, frozen, map(self._step.put, parts))
                meter.add(step, report)
                bar.update()
                last, improved = step == self._steps, False
                validate = self._val is not None and (last or step % train.eval_every == 0)
                if last or validate or step % train.log_every == 0:
                    row = meter.take_means()
                    if validate:
                        row |= self._validate(state, frozen)
                        improved = self._note_best(step, row[f"val/{train.best_by}"])
                    bar.set_postfix(loss=f"{row.get('loss', math.nan):.3f}", refresh=False)
                    logs.write(step, row)
                    meter.restart_clock()
                checkpoints.check()
                stop = must_stop(step)
                if last or improved or stop or step % train.checkpoint_every == 0:
                    meter.wait()
                    with hosts.together():
                        check_owner()
                    logs.flush()
                    self._about["tally"] = dataclasses.asdict(meter.tally)
                    checkpoints.save(step, state, frozen, self._about)
                if stop:
                    return step
        return self._steps

    def _validate(self, state: TrainState, frozen: Params) -> dict[str, float]:
        assert self._val is not None
        params = (state.ema if self._config.inference.use_ema else state.params) | frozen
        scores = self._evaluator(params, self._val).headline
        return {f"val/{name}": value for name, value in scores.items()}

    def _note_best(self, step: int, score: float) -> bool:
        best = self._about["best"]
        if improved := best is None or score > best["score"]:
            self._about["best"] = {"step": step, "score": score}
        return improved
