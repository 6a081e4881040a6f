"""Times the trainer's own training and inference steps, on random data and weights."""

import copy
import pathlib
import tempfile
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import tasks
from omnistvg_jax.benchmark import parts, timing
from omnistvg_jax.layers import precision
from omnistvg_jax.training import state as states
from omnistvg_jax.training.optimizer import Optimizer, part_of
from omnistvg_jax.training.parallel import Devices

_SCHEDULE_STEPS = 1000


class StepBenchmark:
    def __init__(self, config: ConfigDict, *, frames: int, videos_per_device: int) -> None:
        self._config, self._frames, self._devices = config, frames, Devices()
        self._videos = videos_per_device * self._devices.count
        self._optimizer = Optimizer(config.optimizer, _SCHEDULE_STEPS, self._videos)
        task = tasks.for_config(config)(config, {})
        sizes = np.random.default_rng(config.seed), self._videos, frames
        self._batch = jax.device_put(task.random_batch(*sizes), self._devices.by_video)
        self._inputs = jax.device_put(task.random_inputs(*sizes), self._devices.by_video)
        params = jax.device_put(task.init(states.root_key(config.seed)), self._devices.replicated)
        trained, self._frozen = states.separate(params, task, config)
        self._state = jax.device_put(states.start(trained), self._devices.replicated)
        self._parts = {*map(part_of, params), "loss", "optimizer"}

    def measure(self, repeats: int, *, by_part: bool, trace: pathlib.Path | None) -> dict[str, Any]:
        (step, infer), tracing = timing.timed(lambda: self._trace(self._config))
        train, train_compile = timing.timed(lambda: step.lower().compile())
        forward, infer_compile = timing.timed(lambda: infer.lower().compile())
        train_seconds = timing.median_seconds(lambda: self._advance(train), repeats)
        params = self._state.ema | self._frozen
        infer_seconds = timing.median_seconds(lambda: forward(params, self._inputs), repeats)
        memory = timing.peak_memory()
        dtype = precision.choose(self._config.model.dtype)
        ceiling = timing.ceiling(dtype) * self._devices.count
        train_flops, infer_flops = self._count_flops()
        results: dict[str, Any] = {
            "devices": str(self._devices),
            "jax": jax.__version__,
            "dtype": dtype.name,
            "videos": self._videos,
            "frames": self._frames,
            "train_step_ms": 1e3 * train_seconds,
            "infer_ms": 1e3 * infer_seconds,
            "compile_s": tracing + train_compile + infer_compile,
            "peak_memory_gib": memory / 2**30,
            "train_gflop": train_flops.total() / 1e9,
            "infer_gflop": infer_flops.total() / 1e9,
            "ceiling_gflop_per_s": ceiling / 1e9,
            "train_share_of_ceiling": train_flops.total() / train_seconds / ceiling,
            "infer_share_of_ceiling": infer_flops.total() / infer_seconds / ceiling,
            "loss": float(self._loss),
        }
        if by_part or trace:
            shares = self._profile(train, trace)
            results["parts"] = {
                part: {"ms": 1e3 * train_seconds * share, "gflop": train_flops[part] / 1e9}
                for part, share in sorted(shares.items(), key=lambda item: -item[1])
            }
        return results

    def _trace(self, config: ConfigDict) -> tuple[Any, Any]:
        task = tasks.for_config(config)(config, {})
        step = self._devices.compile_training(task, self._optimizer, config.seed)
        infer = self._devices.compile_inference(task)
        return (
            step.trace(self._state, self._frozen, self._batch),
            infer.trace(self._state.ema | self._frozen, self._inputs),
        )

    def _advance(self, train: Any) -> states.TrainState:
        self._state, scalars = train(self._state, self._frozen, self._batch)
        self._loss = scalars["loss"]
        return self._state

    def _count_flops(self) -> list[Any]:
        """Recomputation is not the model's work, and a fused kernel hides its own."""
        plain = copy.deepcopy(self._config)
        plain.model.update(remat=False, fused_attention=False)
        return [parts.flops(traced.jaxpr.jaxpr, self._parts) for traced in self._trace(plain)]

    def _profile(self, train: Any, trace: pathlib.Path | None) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = trace or pathlib.Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            with jax.profiler.trace(folder):
                jax.block_until_ready(self._advance(train))
            return parts.time_shares(folder, train.as_text(), self._parts)
