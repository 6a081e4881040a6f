"""The training loop."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Generator

import jax
import numpy as np
import tqdm
from ml_collections import ConfigDict

from omnistvg_jax.errors import UserError
from omnistvg_jax.splits import Split
from omnistvg_jax.structs import Batch, Params
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import runtime
from omnistvg_jax.training import state as states
from omnistvg_jax.training.checkpoints import Checkpoints
from omnistvg_jax.training.logs import Logs
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import Devices
from omnistvg_jax.training.predictor import Predictor
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import Scalars
from omnistvg_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)
# Called as (first step, end step, rows=videos in a batch, padding included).
Batches = Callable[..., Generator[Batch, None, None]]


class Trainer:
    def __init__(
        self, task: Task, config: ConfigDict, workdir: Workdir, videos: int, val: Split | None
    ) -> None:
        train = config.train
        self._task, self._config, self._workdir, self._val = task, config, workdir, val
        self._steps = train.steps or math.ceil(train.epochs * videos / train.batch_size)
        self._devices = Devices()
        optimizer = Optimizer(config.optimizer, self._steps, train.batch_size)
        self._step = self._devices.compile_training(task, optimizer, config.seed)
        self._predictor = Predictor(task, self._devices, config.inference.videos_per_device)

    def run(self, batches: Batches) -> None:
        """Trains to the last step, from the latest checkpoint if there is one."""
        with contextlib.closing(Checkpoints(self._workdir.checkpoints)) as checkpoints:
            first = checkpoints.latest_step() or 0
            if first >= self._steps:
                _log.info("%s has already reached step %d.", self._workdir.path, first)
                return
            state, frozen = self._restore(checkpoints, first) if first else self._start()
            _log.info(
                "Training %.1fM parameters (%.1fM more are frozen) on %s, from step %d.",
                *(sum(value.size for value in p.values()) / 1e6 for p in (state.params, frozen)),
                self._devices,
                first,
            )
            rows = self._devices.rows(self._config.train.batch_size)
            with (
                contextlib.closing(Logs(self._workdir.path, first)) as logs,
                contextlib.closing(batches(first, self._steps, rows=rows)) as stream,
            ):
                self._loop(state, frozen, stream, first, logs, checkpoints)

    def _start(self) -> tuple[TrainState, Params]:
        params = self._task.init(states.root_key(self._config.seed))
        params = jax.device_put(params | self._task.pretrained(params), self._devices.replicated)
        trained, frozen = states.separate(params, self._task, self._config)
        return jax.device_put(states.start(trained), self._devices.replicated), frozen

    def _restore(self, checkpoints: Checkpoints, step: int) -> tuple[TrainState, Params]:
        trained, frozen = states.shapes(self._task, self._config)
        like_trained = dict.fromkeys(("params", "ema", "moment1", "moment2"), trained)
        items = checkpoints.restore(step, self._devices.replicated, frozen=frozen, **like_trained)
        count = jax.device_put(np.int32(step), self._devices.replicated)
        moments = items["moment1"], items["moment2"]
        return TrainState(count, items["params"], items["ema"], moments), items["frozen"]

    def _loop(
        self,
        state: TrainState,
        frozen: Params,
        stream: Generator[Batch, None, None],
        first: int,
        logs: Logs,
        checkpoints: Checkpoints,
    ) -> None:
        train, meter = self._config.train, _Meter()
        bar = tqdm.tqdm(desc="Training", total=self._steps, initial=first, unit="step")
        with bar:
            for step, batch in enumerate(stream, first + 1):
                batch = jax.device_put(batch, self._devices.by_video)
                state, scalars = self._step(state, frozen, batch)
                meter.add(step, scalars)
                bar.update()
                last = step == self._steps
                validate = self._val is not None and (last or step % train.eval_every == 0)
                if last or validate or step % train.log_every == 0:
                    row = meter.take_means(train.batch_size)
                    bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
                    logs.write(step, row | (self._validate(state, frozen) if validate else {}))
                    meter.restart_clock()
                if last or step % train.checkpoint_every == 0:
                    meter.wait()
                    checkpoints.save(step, state, frozen)

    def _validate(self, state: TrainState, frozen: Params) -> dict[str, float]:
        assert self._val is not None
        params = (state.ema if self._config.inference.use_ema else state.params) | frozen
        scores = self._task.evaluate(self._val, functools.partial(self._predictor, params)).headline
        return {f"val/{name}": value for name, value in scores.items()}


class _Meter:
    """Gathers each step's scalars one step late, so that the devices never wait for the host."""

    def __init__(self) -> None:
        self._running: tuple[int, Scalars] | None = None
        self._rows: list[dict[str, np.ndarray]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def add(self, step: int, scalars: Scalars) -> None:
        self.wait()
        self._running = step, scalars

    def wait(self) -> None:
        if self._running is None:
            return
        (step, row), self._running = jax.device_get(self._running), None
        if not np.isfinite(list(row.values())).all():
            raise UserError(
                f"The loss or a gradient is not finite at step {step}; nothing after the last "
                "checkpoint was saved. Try a lower optimizer.learning_rate."
            )
        self._rows.append(row)

    def take_means(self, batch_size: int) -> dict[str, float]:
        self.wait()
        rows, self._rows = self._rows, []
        means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
        seconds = time.perf_counter() - self._since
        return means | {
            "videos_per_second": len(rows) * batch_size / seconds,
            "peak_host_gib": runtime.peak_host_memory() / 2**30,
        }
