"""JAX keys for dropout, whose bits are a cheap hash of each element's index.

Dropout draws more numbers than all else together. Threefry is slow on them, and XLA's own generator
makes the whole batch's numbers on every device. A hash fuses with the masking and is sharded with
it. It is not meant for anything but masks.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, in which each bit of the input reaches every bit of the output."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _fold_in(words: jax.Array, data: jax.Array | int) -> jax.Array:
    return _mix(words + _mix(words[::-1] ^ data) + np.array([1, 2], np.uint32) * _GOLDEN_RATIO)


def _seed(seed: jax.Array) -> jax.Array:
    return _fold_in(jnp.zeros(2, jnp.uint32), seed.astype(jnp.uint32))


def _bits(words: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    assert width <= 32
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _mix(_mix(index ^ words[0]) + words[1]).astype(f"uint{width}")


def _split(words: jax.Array, shape: Sequence[int]) -> jax.Array:
    return _bits(words, 32, (*shape, 2))


_HASHED = define_prng_impl(
    key_shape=(2,), seed=_seed, split=_split, random_bits=_bits, fold_in=_fold_in, name="hashed"
)


def for_step(seed: jax.Array | int, step: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed, impl=_HASHED), step)
