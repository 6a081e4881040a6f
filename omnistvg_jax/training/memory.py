"""The memory that a training step needs on each device, by the compiler's own analysis."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import psutil
from jax.extend import core

from omnistvg_jax.core.arrays import Batch
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.models.base import Model, with_model_fields
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.training import state as states
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep

GPU_USABLE = 0.95  # Of JAX's pool, which has gaps and also holds the next microbatch.
_CPU_USABLE = 0.8  # The data's loader and the libraries need the rest.
_CPU_AMPLE = 0.5  # Of that. Once glibc has split a freed block, the next step takes a second one.
_OVERFLOW = re.compile(r"(?:Used|required for HLO temporaries \()\s*([\d.]+)([MGT])")
_UNITS = {"M": 2**20, "G": 2**30, "T": 2**40}


@dataclasses.dataclass(frozen=True)
class MemoryStrategy:
    """How a step is fitted into the devices. Its result does not depend on that."""

    accumulate: int
    remat: bool
    fsdp: int

    @classmethod
    def from_config(cls, config: Recipe) -> "MemoryStrategy":
        return cls(config.train.accumulate, config.model.remat, config.parallel.fsdp)

    def __str__(self) -> str:
        return (
            f"train.accumulate={self.accumulate} model.remat={str(self.remat).lower()} "
            f"parallel.fsdp={self.fsdp}"
        )


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The devices to compile for, which need not be there."""

    devices: Sequence[Any]
    capacity: int  # The bytes that training may use on each.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the compiler.
    matcher: Matcher | None = None  # In place of the config's.
    ample: float = 1.0  # The share of the capacity up to which more than one video is run at once.

    @classmethod
    def detect(cls) -> "Hardware":
        device = jax.local_devices()[0]
        if limit := (device.memory_stats() or {}).get("bytes_limit"):
            return cls(
                jax.devices(), round(limit * (GPU_USABLE if device.platform == "gpu" else 1))
            )
        share = _CPU_USABLE / jax.local_device_count()
        return cls(jax.devices(), round(share * psutil.virtual_memory().total), ample=_CPU_AMPLE)


class StepCandidate:
    """A training step under one setting. What is compiled to measure it is not compiled again."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        target: Hardware,
        setting: MemoryStrategy,
        example: Batch,
    ) -> None:
        """`example` is a batch of the longest videos, of any size."""
        same = model.config.model.remat == setting.remat
        self.model = model if same else with_model_fields(model, remat=setting.remat)
        self.devices = devices = Devices(target.devices, fsdp=setting.fsdp)
        self.step = TrainStep(self.model, optimizer, devices, target.matcher, setting.accumulate)
        self.strategy, self._options = setting, dict(target.options) or None
        rows = devices.batch_indices(optimizer.batch_size, setting.accumulate).shape[1]
        self.videos_per_device = rows // devices.count
        self._batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example
        )
        self.trained_bytes, self.frozen_bytes = map(_bytes, devices.abstract(states.shapes(model)))

    @functools.cached_property
    def traced(self) -> Any:
        return self.step.trace(self._batch)

    @functools.cached_property
    def compiled(self) -> Any:
        """The gradients' program or, if a TPU's compiler finds it too large, its bytes."""
        try:
            return self.traced.lower().compile(self._options)
        except jax.errors.JaxRuntimeError as error:
            if said := _OVERFLOW.search(str(error)):
                return round(float(said[1]) * _UNITS[said[2]])
            if "RESOURCE_EXHAUSTED" in str(error):  # A GPU tunes its kernels on real arrays.
                return 2**50
            raise UserError(f"The compiler refused the step: {first_line(error)}.") from error

    @property
    def resident_bytes(self) -> int:
        """The parameters, the EMA, two moments, the gradients and, when accumulating, their sum."""
        return (5 + (self.strategy.accumulate > 1)) * self.trained_bytes + self.frozen_bytes

    def required_bytes(self) -> int:
        """The update works in place, and so needs less than the gradients do."""
        used = self.compiled if isinstance(self.compiled, int) else _peak(self.compiled)
        return used + self.resident_bytes - 2 * self.trained_bytes - self.frozen_bytes

    def intermediates(self) -> int:
        """Returns the bytes that a device would need if it kept every array of the step."""
        return self.resident_bytes + _made(self.traced.jaxpr.jaxpr) // self.devices.count


def _bytes(tree: Any) -> int:
    """Returns what one device holds of these sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _peak(program: Any) -> int:
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def _made(jaxpr: Any) -> int:
    results = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    own = sum(x.size * x.dtype.itemsize for x in results if hasattr(x, "dtype"))
    return own + sum(map(_made, core.subjaxprs(jaxpr)))
