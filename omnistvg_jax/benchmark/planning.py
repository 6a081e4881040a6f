"""Compiles the training step for a TPU slice that is not there, with the real TPU compiler."""

import importlib.util
import math
import re
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from omnistvg_jax.benchmark import parts
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.base import Model
from omnistvg_jax.training import state as states
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep

# For each kind of chip: its slices' dimensions, and the GiB that the compiler lets a program use.
_CHIPS = {"v4": (3, 30.75), "v5e": (2, 15.75), "v5p": (3, 95.74), "v6e": (2, 31.25)}
_MOST_CHIPS = 8960
_OVERFLOW = re.compile(r"(?:Used|required for HLO temporaries \()\s*([\d.]+)([MGT])")
_UNITS = {"M": 2**20, "G": 2**30, "T": 2**40}


def plan(model: Model, tpu: str) -> dict[str, Any]:
    config, train, tpu = model.config, model.config.train, tpu.lower()
    devices = Devices(_describe(tpu), fsdp=config.parallel.fsdp)
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    model = model.changed(dtype=dtype, fused_attention=False)
    step = TrainStep(model, Optimizer(config.optimizer, 1, train.batch_size), devices)
    rows = devices.places(train.batch_size, train.accumulate).shape[1]
    example = model.random_batch(np.random.default_rng(0), 1, config.data.max_frames)
    part = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)
    gradients, update = step.trace(part)

    trained, frozen = map(_bytes, devices.abstract(states.shapes(model)))
    # Beside the gradients' program lie the EMA, two moments and, when accumulating, the sum.
    needed, gathers = (3 + (train.accumulate > 1)) * trained, None
    try:
        program = gradients.lower().compile()
        needed += _peak(program)
        gathers = _gathered(program.as_text())
    except jax.errors.JaxRuntimeError as error:
        if not (used := _OVERFLOW.search(str(error))):
            raise UserError(f"The TPU compiler refused: {str(error).splitlines()[0]}") from error
        needed += round(float(used[1]) * _UNITS[used[2]])
    needed = max(needed, _peak(update.lower().compile()) + frozen)
    capacity = round(_CHIPS[tpu.partition(":")[0]][1] * 2**30)
    return {
        "tpu": tpu,
        "chips": devices.count,
        "frames": config.data.max_frames,
        "videos_per_device": rows // devices.count,
        "bytes_per_device": needed,
        "capacity_bytes": capacity,
        "fits": gathers is not None and needed <= capacity,
        "flops_per_step": train.accumulate * parts.flops(gradients.jaxpr.jaxpr, ()).total(),
        "gathered_shapes": gathers,
    }


def text(plan: dict[str, Any]) -> str:
    advice = (
        "It does not fit. Try --config.train.accumulate=N, --config.model.remat=true, "
        "--config.parallel.fsdp=N or a lower --config.data.max_frames."
    )
    return (
        f"{plan['tpu']}: {plan['chips']} chips, each with {plan['videos_per_device']} x "
        f"{plan['frames']} frames at a time.\n"
        f"Memory on each chip: {plan['bytes_per_device'] / 2**30:.2f} of "
        f"{plan['capacity_bytes'] / 2**30:.2f} GiB.\n"
        f"Work in a step: {plan['flops_per_step'] / 1e12:,.3f} TFLOP.\n"
    ) + ("It fits." if plan["fits"] else advice)


def _describe(tpu: str) -> list[Any]:
    kind, _, shape = tpu.partition(":")
    sides = [int(side) if side.isdecimal() else 0 for side in shape.split("x")]
    if (
        kind not in _CHIPS
        or len(sides) != _CHIPS[kind][0]
        or not 0 < math.prod(sides) <= _MOST_CHIPS
    ):
        raise UserError(
            f"--tpu takes a slice such as v4:2x4x4, v5e:2x4, v5p:2x2x2 or v6e:4x4, not {tpu!r}."
        )
    if not importlib.util.find_spec("libtpu"):
        raise UserError('Planning needs the TPU compiler: run `pip install "jax[tpu]"`.')
    options: dict[str, Any] = {"chip_config_name": "megacore"} if len(sides) == 3 else {}
    if math.prod(sides) == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        return topologies.get_topology_desc(tpu, "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"There is no slice {tpu}: {str(error).splitlines()[0]}") from error


def _bytes(tree: Any) -> int:
    """Returns what one device holds of these sharded arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _peak(program: Any) -> int:
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def _gathered(program: str) -> list[str]:
    """Returns the types of the arrays that devices send whole to each other, rather than sum."""
    results = re.findall(r" = (.*?) (?:all-gather|all-to-all)(?:-start)?\(", program)
    return sorted({found for result in results for found in re.findall(r"\w+\[[\d,]*\]", result)})
