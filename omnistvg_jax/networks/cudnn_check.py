"""Checks once, on the real GPU, that cuDNN's attention agrees with the explicit attention."""

import concurrent.futures
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from omnistvg_jax.core.arrays import Params
from omnistvg_jax.networks.attention import Attention, BlockSpec
from omnistvg_jax.ops import dropout_keys

_log = logging.getLogger(__name__)
_TOLERANCE = 0.05  # The relative error. Rounding to bfloat16 alone gives about 0.01.
SPEC = BlockSpec(64, 2, 64, dropout=0.25)
CASES = "with padding", "with padding and dropout", "in Video Swin's windows"


def example(case: str, spec: BlockSpec) -> tuple[Callable[[Params], Any], Params]:
    """Returns a function that gives an attention layer's loss and gradients, and its argument."""
    rng, width, tokens = np.random.default_rng(0), spec.width, 128
    x, target = rng.standard_normal((2, 2, 2, tokens, width), np.float32)
    arrays: dict[str, Any] = {"input": x}
    for name in ("query", "key", "value", "output"):
        weights = rng.standard_normal((width + 1, width), np.float32) / width**0.5
        arrays |= {f"{name}/kernel": weights[1:], f"{name}/bias": weights[0]}
    lengths = np.array([[tokens, 90], [7, 64]])[..., None, None, None]
    options: dict[str, Any] = {"mask": np.arange(tokens) < lengths, "train": "dropout" in case}
    if "windows" in case:
        options = {"groups": rng.integers(9, size=x.shape[:-1])}
        arrays["logit_bias"] = rng.standard_normal((spec.heads, tokens, tokens), np.float32)

    def loss(arrays: Params) -> jax.Array:
        params = traverse_util.unflatten_dict(arrays, sep="/")
        x, bias = params.pop("input").astype(spec.dtype), params.pop("logit_bias", None)
        rngs = {"dropout": dropout_keys.for_step(0, 0)}
        y = Attention(spec).apply({"params": params}, x, x, x, bias=bias, rngs=rngs, **options)
        return jnp.square(jnp.asarray(y, jnp.float32) - target).mean()

    return jax.value_and_grad(loss), arrays


@functools.cache
def agrees() -> bool:
    """Tells whether cuDNN's attention can be used, and logs a warning if it cannot."""
    try:
        # The caller may be inside a JAX trace, and a new thread is not.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            error = float(pool.submit(jax.jit(lambda: _largest_error())).result())
        reason = "" if error < _TOLERANCE else f"it is off by {error:.0%}"
    except (RuntimeError, NotImplementedError, ValueError) as failure:
        reason = str(failure).partition("\n")[0]
    if reason:
        _log.warning(
            "cuDNN's attention is not used, as with model.fused_attention=false: %s", reason
        )
    return not reason


def _largest_error() -> jax.Array:
    """Compares the input's gradients, which depend on both the forward and the backward kernel."""

    def gradient(case: str, fused: bool) -> jax.Array:
        function, arrays = example(case, dataclasses.replace(SPEC, dtype=jnp.bfloat16, fused=fused))
        # The barrier keeps the compiler from evaluating the layer itself, as a constant.
        return function(jax.lax.optimization_barrier(arrays))[1]["input"]

    pairs = [(gradient(case, True), gradient(case, False)) for case in CASES[1:]]
    return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()
