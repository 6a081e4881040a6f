"""Compares the GPU's own ways to compute attention with the plain one, once, on the real device."""

import concurrent.futures
import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks.attention import Attention, BlockSpec, EncoderLayer

_log = logging.getLogger(__name__)
_TOLERANCE = 0.05  # Of the norm. Rounding to bfloat16 alone gives about 0.01.
_FUSED = BlockSpec(64, 2, 64, dropout=0.5, dtype=jnp.bfloat16, fused=True)
_FEW = 10  # Tokens, as a frame's queries.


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
    """Forward and backward: Video Swin's windows, then layers with padding and dropout."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, slope = rng.standard_normal((2, 1, 2, 128, _FUSED.width), np.float32)
    windows = {"groups": rng.integers(9, size=x.shape[:-1]), "bias": x[0] @ slope[0].mT / 8}
    mask = rng.random((1, 2, 128)) < 0.8
    padded, layer = {"mask": mask[..., None, None, :], "train": True}, {"train": True}

    def error(
        spec: BlockSpec, kind: Any, x: np.ndarray, arguments: Any, options: dict
    ) -> jax.Array:
        plain = dataclasses.replace(spec, fused=False, spelled_out=False)
        variables = kind(plain).init({"params": key, "dropout": key}, *arguments(x), **options)

        def results(spec: BlockSpec) -> jax.Array:
            run = functools.partial(kind(spec).apply, rngs={"dropout": key}, **options)
            y, back = jax.vjp(lambda x: run(variables, *arguments(x)), jnp.asarray(x, spec.dtype))
            of_x = back(slope[:, :, : x.shape[2]].astype(y.dtype))
            return jnp.stack([y, *of_x]).reshape(2, -1).astype(jnp.float32)

        right, norm = results(plain), functools.partial(jnp.linalg.norm, axis=1)
        return norm(results(spec) - right) / norm(right)

    errors = [error(_FUSED, Attention, x, lambda x: (x, x, x), own) for own in (windows, padded)]
    few, real = _FUSED.for_few_tokens(), mask[..., :_FEW]
    errors.append(error(few, EncoderLayer, x[:, :, :_FEW], lambda x: (x, 0.0, real), layer))
    return jnp.stack(errors).max()
