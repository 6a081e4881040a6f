"""A JAX random number generator for dropout masks, which hashes the index of each element.

JAX's default generator, Threefry, makes the whole training step slower (see
tests/benchmark/custom_ops.py). This hash is cheap, but it is only good enough for dropout masks.

An element is hashed by its index in the global batch. A video therefore gets the same masks
however the batch is split over devices and microbatches, even from a plain `nn.Dropout`. A key
holds four integers: two random words, the index in the global batch of the first local video, and
the number of local videos. The first axis of a mask must run over those videos.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from omnistvg_jax.ops import fusion

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _mix(x: jax.Array) -> jax.Array:
    """Applies MurmurHash3's finaliser, in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _fold_in(key: jax.Array, data: jax.Array | int) -> jax.Array:
    # Flax folds in a constant for each layer, which would make each layer's kernels different.
    key, data = fusion.computed_once((key, data))
    words = key[:2]
    words = _mix(words + _mix(words[::-1] ^ data) + np.array([1, 2], np.uint32) * _GOLDEN_RATIO)
    return jnp.concatenate([words, key[2:]])


def _seed(seed: jax.Array) -> jax.Array:
    return _fold_in(jnp.array([0, 0, 0, 1], jnp.uint32), seed.astype(jnp.uint32))


def _hash(key: jax.Array, shape: Sequence[int], start: jax.Array | int = 0) -> jax.Array:
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _mix(_mix((index + start) ^ key[0]) + key[1])


def _bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    assert width <= 32
    key, (rows, *others) = fusion.computed_once(key), shape or (0,)
    per_video = np.uint32(rows) // key[3] * np.uint32(math.prod(others) % 2**32)
    return _hash(key, shape, key[2] * per_video).astype(f"uint{width}")


def _split(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    return jnp.concatenate([_hash(key, (*shape, 2)), jnp.broadcast_to(key[2:], (*shape, 2))], -1)


_HASHED = define_prng_impl(
    key_shape=(4,), seed=_seed, split=_split, random_bits=_bits, fold_in=_fold_in, name="hashed"
)


def for_step(seed: jax.Array | int, step: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed, impl=_HASHED), step)


def for_videos(key: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns a step's key for the videos at these consecutive indices of the global batch."""
    first = (indices - jnp.arange(len(indices))).max()  # A dropped video's index is -1.
    videos = jnp.array([first, len(indices)]).astype(jnp.uint32)
    words = jax.random.key_data(key)[:2]
    return jax.random.wrap_key_data(jnp.concatenate([words, videos]), impl=_HASHED)
