"""SAM 2's image encoder: a Hiera (Ryali et al. 2023) with a feature pyramid."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks import attention_kernels as kernels
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.backbones import clip

WIDTH = 256  # Of the image embedding, in every size of SAM 2.
STRIDE = 16  # The pixels on the side of one of its cells.
_IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CUBIC = -0.75  # PyTorch's coefficient for bicubic resizing. JAX's is -0.5.


@dataclasses.dataclass(frozen=True)
class HieraSpec:
    """The first four have an entry for each stage."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    windows: tuple[int, ...]
    global_blocks: tuple[int, ...]
    background_side: int  # Of the position embedding that is stretched over the image.


class Features(NamedTuple):
    """One frame's feature maps, [rows, columns, channels]."""

    embedding: jax.Array  # At a stride of 16.
    middle: jax.Array  # At a stride of 8.
    fine: jax.Array  # At a stride of 4.


def gelu(x: jax.Array) -> jax.Array:
    return nn.gelu(x, approximate=False)


def _pool(x: jax.Array) -> jax.Array:
    *batch, rows, columns, channels = x.shape
    return x.reshape(*batch, rows // 2, 2, columns // 2, 2, channels).max((-4, -2))


def _to_windows(x: jax.Array, side: int) -> jax.Array:
    """Maps [H, W, C] to [windows, side, side, C]. The zeros that pad it are attended to."""
    x = jnp.pad(x, [(0, -len(x) % side)] * 2 + [(0, 0)])
    count = len(x) // side
    return jax.lax.collapse(x.reshape(count, side, count, side, -1).swapaxes(1, 2), 0, 2)


def _from_windows(windows: jax.Array, size: int) -> jax.Array:
    side = windows.shape[1]
    count = -(-size // side)
    x = windows.reshape(count, count, side, side, -1).swapaxes(1, 2)
    return x.reshape(count * side, count * side, -1)[:size, :size]


class HieraBlock(nn.Module):
    """A pre-norm layer with window attention. One that widens also pools its queries."""

    spec: BlockSpec
    window: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, pools = self.spec, x.shape[-1] != self.spec.width
        normed = nn.LayerNorm(name="norm1")(x)
        if pools:
            x = _pool(spec.dense(spec.width, "shortcut")(normed))
        windows = _to_windows(normed, self.window)
        query, key, value = (spec.dense(spec.width, n)(windows) for n in ("query", "key", "value"))
        query = (_pool(query) if pools else query) * (spec.width // spec.heads) ** -0.5
        heads = (
            y.reshape(len(y), -1, spec.heads, spec.width // spec.heads).astype(spec.matmul_dtype)
            for y in (query, key, value)
        )
        attended = _from_windows(kernels.in_chunks(*heads).reshape(query.shape), len(x))
        x += spec.dense(spec.width, "attention_output")(attended)
        return clip.feed_forward(clip.TowerSpec(spec, layers=1, positions=0, epsilon=1e-6), x)


class ImageEncoder(nn.Module):
    hiera: HieraSpec
    spec: BlockSpec  # It gives the precision. Each stage has its own sizes.

    @nn.compact
    def __call__(self, pixels: jax.Array) -> Features:
        """Takes one square of uint8 RGB, whose side is a multiple of 32."""
        hiera, dense = self.hiera, self.spec.dense
        mean, deviation = jnp.array(_IMAGENET_COLOURS)
        embed = nn.Conv(hiera.widths[0], (7, 7), strides=4, padding=3, name="patches")
        x = embed((pixels / 255 - mean) / deviation)
        x += self._positions(len(x))
        stages = []
        for stage, (width, heads) in enumerate(zip(hiera.widths, hiera.heads, strict=True)):
            spec = dataclasses.replace(
                self.spec, width=width, heads=heads, feedforward=4 * width, activation=gelu
            )
            for index in range(first := sum(hiera.depths[:stage]), first + hiera.depths[stage]):
                window = hiera.windows[stage - (stage > 0 and index == first)]
                window = len(x) if index in hiera.global_blocks else window
                x = HieraBlock(spec, window, name=f"layer_{index}")(x)
            stages.append(x)
        coarse, embedding, middle, fine = (
            dense(WIDTH, f"lateral_{index}")(x) for index, x in enumerate(reversed(stages))
        )
        return Features(
            embedding + coarse.repeat(2, 0).repeat(2, 1),
            dense(WIDTH // 4, "middle")(middle).astype(self.spec.matmul_dtype),
            dense(WIDTH // 8, "fine")(fine).astype(self.spec.matmul_dtype),
        )

    @nn.nowrap
    def _positions(self, side: int) -> jax.Array:
        hiera, zeros = self.hiera, nn.initializers.zeros
        background, window = (
            self.param(name, zeros, (1, hiera.widths[0], size, size))[0].transpose(1, 2, 0)
            for name, size in [
                ("pos_embed", hiera.background_side),
                ("pos_embed_window", hiera.windows[0]),
            ]
        )
        stretch = _bicubic_weights(len(background), side)
        stretched = jnp.einsum("ya,xb,abc->yxc", stretch, stretch, background)
        return stretched + jnp.tile(window, (side // len(window),) * 2 + (1,))


def _bicubic_weights(old: int, new: int) -> np.ndarray:
    """Returns the matrix [new, old] of PyTorch's bicubic resizing, which repeats the border."""
    taps = np.arange(-2, old + 2)
    d = np.abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - taps)
    near, far = ((_CUBIC + 2) * d - _CUBIC - 3) * d**2 + 1, _CUBIC * (((d - 5) * d + 8) * d - 4)
    return np.select([d <= 1, d < 2], [near, far]) @ np.eye(old)[taps.clip(0, old - 1)]
