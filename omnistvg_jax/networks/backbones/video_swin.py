"""Video Swin Transformer with one feature map a frame.

In space it follows the reference: maps are padded to whole windows without a mask, and an axis
no longer than its window is neither shifted nor padded. In time the windows are always whole
and shifted, and padded frames are masked, so that a video's features do not depend on its batch.
The two agree where the number of frames is a multiple of the window and larger than it.
"""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks.attention import Attention, BlockSpec
from omnistvg_jax.networks.layers import dense, layer_norm
from omnistvg_jax.networks.repetition import traced_once
from omnistvg_jax.ops.fusion import computed_once

_AXES = (1, 2, 3)


def _pad_to_multiple(x: jax.Array, multiples: Sequence[int]) -> jax.Array:
    ends = [(0, -size % multiple) for size, multiple in zip(x.shape[1:4], multiples, strict=True)]
    return jnp.pad(x, [(0, 0), *ends, (0, 0)])


def _to_windows(x: jax.Array, window: Sequence[int]) -> jax.Array:
    """Maps [B, T, H, W, D] to [B, windows, tokens, D]."""
    (batch, frames, rows, columns, width), (t, h, w) = x.shape, window
    x = x.reshape(batch, frames // t, t, rows // h, h, columns // w, w, width)
    return x.transpose(0, 1, 3, 5, 2, 4, 6, 7).reshape(batch, -1, t * h * w, width)


def _from_windows(x: jax.Array, window: Sequence[int], shape: Sequence[int]) -> jax.Array:
    (batch, frames, rows, columns, width), (t, h, w) = shape, window
    x = x.reshape(batch, frames // t, rows // h, columns // w, t, h, w, width)
    return x.transpose(0, 1, 4, 2, 5, 3, 6, 7).reshape(shape)


def _relative_index(window: Sequence[int]) -> np.ndarray:
    """Returns [tokens, tokens]: the row of the bias table for each pair in a window."""
    coordinates = np.indices(window).reshape(3, -1)
    offsets = coordinates[:, :, None] - coordinates[:, None] + np.array(window)[:, None, None] - 1
    return np.ravel_multi_index(tuple(offsets), [2 * size - 1 for size in window])


def _group_labels(frame_mask: jax.Array, shape: Sequence[int], shift: Sequence[int]) -> jax.Array:
    """Returns group labels [B, T, H, W, 1]. A token attends only to tokens with its own label.

    A label tells along which axes the cyclic shift wraps the token around. Padding gets 8.
    """
    t, h, w = (np.arange(size) < by for size, by in zip(shape[1:4], shift, strict=True))
    labels = 4 * t[:, None, None] + 2 * jnp.asarray(h)[:, None] + w
    real = jnp.pad(frame_mask, [(0, 0), (0, shape[1] - frame_mask.shape[1])])
    return jnp.where(real[:, :, None, None], labels, 8)[..., None]


class SwinBlock(nn.Module):
    heads: int
    window: Sequence[int]
    shifted: bool
    dtype: jax.typing.DTypeLike
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array, frame_mask: jax.Array) -> jax.Array:
        width = x.shape[-1]
        x = computed_once(x + self._attend(layer_norm(self.dtype, "norm1")(x), frame_mask))
        y = dense(4 * width, dtype=self.dtype, name="hidden")(layer_norm(self.dtype, "norm2")(x))
        # A GPU fuses the approximate GELU into the matmul. Its error is below that of bfloat16.
        y = nn.gelu(y, approximate=self.fused)
        return computed_once(x + dense(width, dtype=self.dtype, name="output")(y))

    @nn.nowrap
    def _attend(self, x: jax.Array, frame_mask: jax.Array) -> jax.Array:
        _, frames, rows, columns, width = x.shape
        t, h, w = self.window
        window = t, min(h, rows), min(w, columns)
        shift = np.array([t // 2, h // 2 * (rows > h), w // 2 * (columns > w)]) * self.shifted
        x = _pad_to_multiple(x, window)
        tokens, groups = (
            _to_windows(jnp.roll(item, (-shift).tolist(), _AXES), window)
            for item in (x, _group_labels(frame_mask, x.shape, shift.tolist()))
        )
        table_shape = math.prod(2 * size - 1 for size in self.window), self.heads
        table = self.param("relative_bias", nn.initializers.normal(0.02), table_shape)
        # For a shrunken window the reference takes the corner of the full index, and so do we.
        count = math.prod(window)
        bias = table.T[:, _relative_index(self.window)[:count, :count]]
        tokens, groups, bias = computed_once((tokens, groups, bias))
        spec = BlockSpec(width, self.heads, 0, dtype=self.dtype, fused=self.fused)
        attention = Attention(spec, name="attention")
        y = attention(tokens, tokens, tokens, bias=bias, groups=groups[..., 0])
        y = _from_windows(y, window, x.shape)
        return jnp.roll(y, shift.tolist(), _AXES)[:, :frames, :rows, :columns]


class PatchMerging(nn.Module):
    dtype: jax.typing.DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, frames, rows, columns, width = (x := _pad_to_multiple(x, (1, 2, 2))).shape
        # The four neighbours are stacked column by column.
        x = x.reshape(batch, frames, rows // 2, 2, columns // 2, 2, width)
        x = x.transpose(0, 1, 2, 4, 5, 3, 6).reshape(batch, frames, rows // 2, columns // 2, -1)
        reduction = dense(2 * width, use_bias=False, dtype=self.dtype, name="reduction")
        return reduction(layer_norm(self.dtype, "norm")(x))


class VideoSwin(nn.Module):
    """The defaults are Video Swin-T's."""

    width: int = 96
    depths: Sequence[int] = (2, 2, 6, 2)
    heads: Sequence[int] = (3, 6, 12, 24)
    window: Sequence[int] = (8, 7, 7)
    patch: int = 4
    dtype: jax.typing.DTypeLike = jnp.float32
    fused: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, video: jax.Array, frame_mask: jax.Array) -> jax.Array:
        """Maps normalised frames [B, T, H, W, 3] to [B, T, h, w, D], before the final norm."""
        patch = self.patch, self.patch
        embed = nn.Conv(self.width, patch, patch, "VALID", dtype=self.dtype, name="patches")
        x = layer_norm(self.dtype, "patch_norm")(embed(_pad_to_multiple(video, (1, *patch))))
        block_type = traced_once(self, nn.remat(SwinBlock) if self.remat else SwinBlock)
        for stage, (depth, heads) in enumerate(zip(self.depths, self.heads, strict=True)):
            if stage > 0:
                x = PatchMerging(self.dtype, name=f"merge{stage - 1}")(x)
            for block in range(depth):
                name = f"stage{stage}_{block}"
                shifted = block % 2 == 1
                layer = block_type(heads, self.window, shifted, self.dtype, self.fused, name=name)
                x = layer(x, frame_mask)
        return x
