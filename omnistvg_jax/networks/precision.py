"""Chooses the layers' dtype and attention kernel. Parameters and losses are always float32."""

import contextlib
import contextvars
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from omnistvg_jax.core.recipe import NetworkConfig
from omnistvg_jax.networks import cudnn_check
from omnistvg_jax.networks.attention import BlockSpec

_CPU = pathlib.Path("/proc/cpuinfo")
_PLANNED: contextvars.ContextVar[int | None] = contextvars.ContextVar("generation", default=None)


@contextlib.contextmanager
def planning_for(generation: int) -> Iterator[None]:
    """Pretends that the device is an NVIDIA GPU of that major compute capability, for `plan`."""
    token = _PLANNED.set(generation)
    try:
        yield
    finally:
        _PLANNED.reset(token)


def is_recent_nvidia() -> bool:
    """Tells whether the devices are NVIDIA GPUs of the Ampere generation or later."""
    if generation := _PLANNED.get():
        return generation >= 8
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def resolve_dtype(name: str) -> jnp.dtype:
    """Reads `model.dtype`. CPUs and older GPUs, such as Colab's T4, only emulate bfloat16."""
    native = jax.default_backend() == "tpu" or is_recent_nvidia()
    return jnp.dtype(("bfloat16" if native else "float32") if name == "auto" else name)


def use_cpu_bfloat16() -> bool:
    """Tells whether frozen image towers should multiply in bfloat16 on this CPU."""
    is_exact = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    has_instructions = _CPU.exists() and "avx512_bf16" in _CPU.read_text()
    return jax.default_backend() == "cpu" and has_instructions and not is_exact


def block_spec(model: NetworkConfig, **options: Any) -> BlockSpec:
    """Reads the sizes and the precision from a config's `model`."""
    dtype = resolve_dtype(model.dtype)
    sizes = model.width, model.heads, model.feedforward, model.dropout
    fused = model.fused_attention and dtype == jnp.bfloat16 and is_recent_nvidia()
    fused = fused and bool(_PLANNED.get() or cudnn_check.agrees())
    return BlockSpec(*sizes, dtype=dtype, fused=fused, **options)
