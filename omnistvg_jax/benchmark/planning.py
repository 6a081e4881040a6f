"""Compiles the training step for a TPU slice or a GPU that is not there, with its compiler."""

import collections
import importlib.util
import math
import re
from typing import Any

import jax
import numpy as np
import tabulate
from jax.experimental import topologies

from omnistvg_jax.benchmark import gpus, kernels, parts
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.base import Model
from omnistvg_jax.networks import precision
from omnistvg_jax.training import state as states
from omnistvg_jax.training.optimizer import Optimizer, part_of
from omnistvg_jax.training.parallel import TrainStep

# For each kind of chip: its slices' dimensions, and the GiB that the compiler lets a program use.
_CHIPS = {"v4": (3, 30.75), "v5e": (2, 15.75), "v5p": (3, 95.74), "v6e": (2, 31.25)}
_MOST_CHIPS = 8960
_OVERFLOW = re.compile(r"(?:Used|required for HLO temporaries \()\s*([\d.]+)([MGT])")
_UNITS = {"M": 2**20, "G": 2**30, "T": 2**40}
_COLUMNS = "kernels", "traffic_bytes", "flops"


def _for_the_host(cost: jax.Array, target_mask: jax.Array) -> jax.Array:
    """A call to the host compiles only for a live GPU. One kernel with its shapes stands in."""
    return cost.argmin(-2) * target_mask


class _Step:
    """The two programs of a training step, traced for devices that are not there."""

    def __init__(self, model: Model, devices: Devices, frames: int, *, gpu: bool = False) -> None:
        config, train = model.config, model.config.train
        self.hides_work = config.model.remat or precision.block_spec(config.model).fused
        self._options, self._accumulate = gpus.OPTIONS if gpu else {}, train.accumulate
        matcher = _for_the_host if gpu and config.matcher == "host" else None
        step = TrainStep(model, Optimizer(config.optimizer, 1, train.batch_size), devices, matcher)
        rows = devices.places(train.batch_size, train.accumulate).shape[1]
        self.videos = rows // devices.count
        example = model.random_batch(np.random.default_rng(0), 1, frames)
        part = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)
        self.gradients, self._update = step.trace(part)
        self._trained, self._frozen = map(_bytes, devices.abstract(states.shapes(model)))

    def compile(self) -> Any:
        return self.gradients.lower().compile(self._options)

    def needs(self, gradients: int) -> int:
        """Beside the gradients' bytes lie the EMA, two moments and, when accumulating, the sum."""
        updating = _peak(self._update.lower().compile(self._options)) + self._frozen
        return max(gradients + (3 + (self._accumulate > 1)) * self._trained, updating)


def plan(model: Model, tpu: str, frames: int | None = None) -> dict[str, Any]:
    config, tpu, frames = model.config, tpu.lower(), frames or model.config.data.max_frames
    devices = Devices(_describe(tpu), fsdp=config.parallel.fsdp)
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    step = _Step(model.changed(dtype=dtype, fused_attention=False), devices, frames)
    try:
        program = step.compile()
        used, gathers = _peak(program), _gathered(program.as_text())
    except jax.errors.JaxRuntimeError as error:
        if not (said := _OVERFLOW.search(str(error))):
            raise UserError(f"The TPU compiler refused: {str(error).splitlines()[0]}") from error
        used, gathers = round(float(said[1]) * _UNITS[said[2]]), None
    needed, capacity = step.needs(used), round(_CHIPS[tpu.partition(":")[0]][1] * 2**30)
    work = parts.flops(step.gradients.jaxpr.jaxpr, ()).total()
    return {
        "tpu": tpu,
        "chips": devices.count,
        "frames": frames,
        "videos_per_device": step.videos,
        "bytes_per_device": needed,
        "capacity_bytes": capacity,
        "fits": gathers is not None and needed <= capacity,
        "flops_per_step": config.train.accumulate * work,
        "gathered_shapes": gathers,
    }


def plan_gpu(model: Model, gpu: str, frames: int | None = None) -> tuple[dict[str, Any], str]:
    """Also returns the gradients' program."""
    card, frames = gpus.card(gpu), frames or model.config.data.max_frames
    devices = Devices(card.devices(), fsdp=model.config.parallel.fsdp)
    with precision.planning_for(card.capability[0]):
        step = _Step(model, devices, frames, gpu=True)
        dtype = precision.choose(model.config.model.dtype)
    try:
        program = step.compile()
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The GPU compiler refused: {str(error).splitlines()[0]}") from error
    names = {*map(part_of, model.shapes), "loss"}
    counted = _Step(parts.plain(model), devices, frames) if step.hides_work else step
    shares: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for kernel in (launched := kernels.of(listing := program.as_text())):
        moved = kernel.launches * kernel.bytes
        shares[parts.part(kernel.scope, names)].update(kernels=kernel.launches, traffic_bytes=moved)
    for name, work in parts.flops(counted.gradients.jaxpr.jaxpr, names).items():
        shares[name]["flops"] = work
    total, needed = {k: sum(own[k] for own in shares.values()) for k in _COLUMNS}, _peak(program)
    seconds = max(total["traffic_bytes"] / card.bandwidth, total["flops"] / card.flops)
    return {
        "gpu": card.name,
        "dtype": dtype.name,
        "frames": frames,
        "videos_per_device": step.videos,
        "accumulate": model.config.train.accumulate,
        "bytes_per_device": (needed := step.needs(needed)),
        "capacity_bytes": card.capacity,
        "fits": needed <= card.capacity,
        **total,
        "kernels_in_open_loops": sum(one.launches for one in launched if one.unbounded),
        "least_ms": 1e3 * seconds,
        "parts": {
            name: {column: own[column] for column in _COLUMNS}
            for name, own in sorted(shares.items(), key=lambda item: -item[1]["traffic_bytes"])
        },
    }, listing


def text(plan: dict[str, Any]) -> str:
    at_once = f"{plan['videos_per_device']} x {plan['frames']} frames at a time"
    needed, capacity = (plan[name] / 2**30 for name in ("bytes_per_device", "capacity_bytes"))
    remedies = "--config.train.accumulate=N, --config.model.remat=true"
    if "tpu" in plan:
        remedies += ", --config.parallel.fsdp=N"
        lines = [
            f"{plan['tpu']}: {plan['chips']} chips, each with {at_once}.",
            f"Memory on each chip: {needed:.2f} of {capacity:.2f} GiB.",
            f"Work in a step: {plan['flops_per_step'] / 1e12:,.3f} TFLOP.",
        ]
    else:
        rows = [
            (name, own["kernels"], own["traffic_bytes"] / 1e9, own["flops"] / 1e9)
            for name, own in [*plan["parts"].items(), ("all", plan)]
        ]
        lines = [
            f"{plan['gpu']}, in {plan['dtype']}: {at_once}, accumulate={plan['accumulate']}.",
            "",
            tabulate.tabulate(rows, ["part", "kernels", "traffic, GB", "GFLOP"], floatfmt=",.1f"),
            "",
            f"{plan['kernels_in_open_loops']} kernels are in loops that may take further trips.",
            f"At the card's peak rates these gradients take {plan['least_ms']:,.1f} ms or more. "
            "That is a bound, not a measurement.",
            f"Memory: {needed:.2f} of the {capacity:.2f} GiB that JAX takes by default.",
        ]
    advice = f"It does not fit. Try {remedies} or a lower --config.data.max_frames."
    return "\n".join([*lines, "It fits." if plan["fits"] else advice])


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
