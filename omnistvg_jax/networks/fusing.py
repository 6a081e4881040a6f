"""Compares the GPU's own ways to compute attention with the plain one, once, on the real device."""

import concurrent.futures
import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks.attention import Attention, BlockSpec

_log = logging.getLogger(__name__)
_TOLERANCE = 0.05  # Of the norm. Rounding to bfloat16 alone gives about 0.01.
_FUSED = BlockSpec(64, 2, 0, dropout=0.5, dtype=jnp.bfloat16, fused=True)


@functools.cache
def agrees() -> bool:
    """If it does not, or fails, the run goes on with the plain way and says so."""
    try:
        with concurrent.futures.ThreadPoolExecutor() as apart:  # The caller may be being traced.
            error = float(apart.submit(jax.jit(_largest_error)).result())
        fault = "" if error < _TOLERANCE else f"it is off by {error:.0%}"
    except (RuntimeError, NotImplementedError, ValueError) as failure:
        fault = str(failure).partition("\n")[0]
    if fault:
        _log.warning(
            "cuDNN's attention is not used, as with model.fused_attention=false: %s", fault
        )
    return not fault


def _largest_error() -> jax.Array:
    """Forward and backward, with padding and dropout, and with Video Swin's windows."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, slope = rng.standard_normal((2, 1, 2, 128, _FUSED.width), np.float32)
    windows = {"groups": rng.integers(9, size=x.shape[:-1]), "bias": x[0] @ slope[0].mT / 8}
    padded = {"mask": rng.random((1, 2, 1, 1, 128)) < 0.8, "train": True}
    plain = dataclasses.replace(_FUSED, fused=False)
    variables = Attention(plain).init(key, x, x, x)

    def results(spec: BlockSpec, options: dict) -> jax.Array:
        attend: Any = functools.partial(Attention(spec).apply, rngs={"dropout": key}, **options)
        y, back = jax.vjp(lambda x: attend(variables, x, x, x), jnp.asarray(x, spec.dtype))
        return jnp.stack([y, *back(slope.astype(y.dtype))]).reshape(2, -1).astype(jnp.float32)

    pairs = ([results(spec, own) for spec in (_FUSED, plain)] for own in (windows, padded))
    norm = functools.partial(jnp.linalg.norm, axis=1)
    return jnp.stack([norm(fused - right) / norm(right) for fused, right in pairs]).max()
