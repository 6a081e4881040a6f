"""SAM 2's memory encoder and memory attention. Arrays have a leading axis of N objects."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks import attention_kernels as kernels
from omnistvg_jax.networks import layers, positions
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.sam.hiera import WIDTH, gelu

CHANNELS = 64
FRAMES = 7  # The prompted frame, and the six latest ones.
POINTERS = 16
_LAYERS, _FUSER_LAYERS, _FUSER_KERNEL = 4, 2, 7


class MemoryBank(NamedTuple):
    """What the model remembers of an object.

    Slot 0 holds the prompted frame, and slot k the frame k steps ago, if that is a later one.
    """

    maps: jax.Array  # [N, slots, cells, CHANNELS] in bfloat16, as in the authors' code
    pointers: jax.Array  # [N, POINTERS, WIDTH]
    steps: jax.Array  # [N] the distance of the next frame from the prompted one


class DepthwiseConvolution(nn.Module):
    """A sum of shifted maps, since XLA's grouped convolution is very slow on a CPU."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, side, margin = _FUSER_KERNEL, x.shape[1], (_FUSER_KERNEL // 2,) * 2
        kernel = self.param("kernel", nn.initializers.normal(), (size, size, 1, WIDTH))
        padded = jax.lax.optimization_barrier(jnp.pad(x, [(0, 0), margin, margin, (0, 0)]))
        y = self.param("bias", nn.initializers.zeros, (WIDTH,))
        for top, left in np.ndindex(size, size):
            y += padded[:, top : top + side, left : left + side] * kernel[top, left]
        return jax.lax.optimization_barrier(y)


class MemoryEncoder(nn.Module):
    spec: BlockSpec

    @nn.compact
    def __call__(self, embedding: jax.Array, logits: jax.Array, prompted: jax.Array) -> jax.Array:
        """Fuses a frame's embedding with the masks, and returns [N, cells, CHANNELS]."""
        dense, logits = self.spec.dense, _upscale(_upscale(logits, 1), 2)
        x = jnp.where(prompted[:, None, None], logits > 0, nn.sigmoid(logits))[..., None] * 20 - 10
        for index in range(4):
            x = nn.Conv(4 ** (index + 1), (3, 3), strides=2, padding=1, name=f"down_{index}")(x)
            x = gelu(nn.LayerNorm(use_fast_variance=False, name=f"down_norm_{index}")(x))
        x = dense(WIDTH, "mask_projection")(x) + dense(WIDTH, "feature_projection")(embedding)
        for index in range(_FUSER_LAYERS):  # These are ConvNeXt blocks.
            x = FuserLayer(self.spec, name=f"layer_{index}")(x)
        return jax.lax.collapse(dense(CHANNELS, "projection")(x), 1, 3)


def _upscale(x: jax.Array, axis: int) -> jax.Array:
    """Interpolates an axis linearly to four times its length. `jax.image.resize` takes longer."""
    index = np.arange(x.shape[axis])
    before, after = (jnp.take(x, index + step, axis, mode="clip") for step in (-1, 1))
    phases = [x + w * (y - x) for y, w in [(before, 3 / 8), (before, 1 / 8)]]
    phases += [x + w * (after - x) for w in (1 / 8, 3 / 8)]
    return jax.lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)


class FuserLayer(nn.Module):
    spec: BlockSpec

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.LayerNorm(name="layer_norm")(DepthwiseConvolution(name="depthwise_conv")(x))
        y = gelu(self.spec.dense(4 * WIDTH, "pointwise_conv1")(y))
        scale = self.param("scale", nn.initializers.zeros, (WIDTH,))
        return x + scale * self.spec.dense(WIDTH, "pointwise_conv2")(y)


def _even_then_odd(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x[..., ::2], x[..., 1::2]], -1)


class RotaryProjection(nn.Module):
    """A dense layer whose even channels come first, which makes `_rotate` much faster."""

    spec: BlockSpec

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.spec.kernel_init, (x.shape[-1], WIDTH))
        bias = self.param("bias", nn.initializers.zeros, (WIDTH,))
        matmul = layers.bfloat16_matmul if self.spec.bfloat16_matmuls else layers.flat_matmul
        return matmul(x, _even_then_odd(kernel)) + _even_then_odd(bias)


def _rotate(x: jax.Array, side: int) -> jax.Array:
    """Applies axial rotary embeddings to a `RotaryProjection` of the cells, [..., cells, WIDTH]."""
    xy = jnp.indices((side, side))[::-1].reshape(2, -1).T
    phases = (xy[..., None] / 10_000 ** np.linspace(0, 1, WIDTH // 4, False)).reshape(len(xy), -1)
    cos, sin = jax.lax.optimization_barrier((jnp.cos(phases), jnp.sin(phases)))
    even, odd = jnp.split(x, 2, -1)
    return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1)


class MemoryLayer(nn.Module):
    """A pre-norm decoder layer with one head."""

    spec: BlockSpec

    @nn.compact
    def __call__(
        self, x: jax.Array, maps: jax.Array, pointers: jax.Array, values: jax.Array, mask: jax.Array
    ) -> jax.Array:
        """`maps` and `pointers` include their positions, and `values` holds both without them."""
        spec, side = self.spec, round(x.shape[1] ** 0.5)

        def project(name: str, y: jax.Array) -> jax.Array:
            return spec.dense(WIDTH, name)(y)

        def attend(name: str, y: jax.Array, *others: jax.Array, **mask: jax.Array) -> jax.Array:
            query = _rotate(RotaryProjection(spec, name=name)(y), side) * WIDTH**-0.5
            heads = (z[:, :, None].astype(spec.matmul_dtype) for z in (query, *others))
            return kernels.in_chunks(*heads, **mask)[:, :, 0]

        y = layers.layer_norm(jnp.float32, "norm1")(x)
        key = _rotate(RotaryProjection(spec, name="self_key")(y), side)
        x += project("self_output", attend("self_query", y, key, project("self_value", y)))

        x = jnp.broadcast_to(x, (len(maps), *x.shape[1:]))
        y = layers.layer_norm(jnp.float32, "norm2")(x)
        to_keys = RotaryProjection(spec, name="cross_key")
        keys = jax.lax.collapse(_rotate(to_keys(maps), side), 1, 3), to_keys(pointers)
        key = jnp.concatenate(keys, 1, dtype=spec.matmul_dtype)
        # The weights sum to 1, so the narrow values can be averaged first and projected after.
        averages = attend("cross_query", y, key, values, mask=mask)
        x += project("cross_output", project("cross_value", averages))

        y = layers.layer_norm(jnp.float32, "norm3")(x)
        return x + project("output", nn.relu(spec.dense(spec.feedforward, "hidden")(y)))


class MemoryAttention(nn.Module):
    spec: BlockSpec

    @nn.compact
    def __call__(self, embedding: jax.Array, bank: MemoryBank, times: jax.Array) -> jax.Array:
        """Conditions a frame's embedding on each object's memory. Returns [N, cells, WIDTH].

        `times` [FRAMES, 1, CHANNELS] marks the frames 1 to 6 steps ago, then the prompted one.
        """
        side, (count, slots, cells, _) = len(embedding), bank.maps.shape
        maps = bank.maps + positions.grid_code(side, side, CHANNELS) + times[np.arange(slots) - 1]

        # Each pointer is split into four tokens, whose position is its distance in frames.
        splits, ages = WIDTH // CHANNELS, jnp.arange(POINTERS)
        distances = jnp.where(ages > 0, ages, bank.steps[:, None]) / (POINTERS - 1)
        code = _even_then_odd(positions.sine_code(distances, WIDTH // 2))
        code = code.repeat(2, -1).repeat(splits, 1)
        tokens = bank.pointers.reshape(count, -1, CHANNELS)
        pointers = tokens + layers.dense(CHANNELS, name="pointer_positions")(code)

        filled = ages < bank.steps[:, None]
        mask = jnp.hstack([filled[:, :slots].repeat(cells, 1), filled.repeat(splits, 1)])
        values = jnp.concatenate([jax.lax.collapse(bank.maps, 1, 3), tokens], 1)
        # Until the first cross-attention, the objects share one row.
        x = embedding.reshape(1, cells, -1) + 0.1 * positions.grid_code(side, side, WIDTH)
        for index in range(_LAYERS):
            layer = MemoryLayer(self.spec, name=f"layer_{index}")
            x = layer(x, maps, pointers, values, mask[:, None, None])
        return layers.layer_norm(jnp.float32, "norm")(x)
