"""Data parallelism: parameters on every device, and each batch shared among them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from omnistvg_jax.ops.matching import match_on_host
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.step import train_step


class Devices:
    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        self._mesh = Mesh(np.array(devices or jax.local_devices()), ("data",))
        self.count = self._mesh.size
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.by_video = NamedSharding(self._mesh, PartitionSpec("data"))

    def __str__(self) -> str:
        return f"{self.count} x {self._mesh.devices[0].device_kind}"

    def rows(self, videos: int) -> int:
        """Returns the smallest batch that holds `videos` and divides among the devices."""
        return -(-videos // self.count) * self.count

    def compile_training(self, task: Task, optimizer: Optimizer, seed: int) -> Any:
        """Returns `step(state, frozen, batch)`, which uses up `state`."""
        # Under plain jit, a callback would gather every video's costs on one device.
        spec = self.by_video.spec
        matcher = jax.shard_map(match_on_host, mesh=self._mesh, in_specs=spec, out_specs=spec)
        return jax.jit(
            functools.partial(
                train_step, task=task, optimizer=optimizer, matcher=matcher, seed=seed
            ),
            in_shardings=(self.replicated, self.replicated, self.by_video),
            out_shardings=self.replicated,
            donate_argnums=0,
        )

    def compile_inference(self, task: Task) -> Any:
        """Returns `infer(params, inputs)`."""
        shardings = self.replicated, self.by_video
        return jax.jit(task.infer, in_shardings=shardings, out_shardings=self.by_video)
