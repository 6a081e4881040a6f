"""Bottleneck ResNet (v1.5, as in torchvision) with frozen batch norm."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.layers import convolve, flat_matmul
from omnistvg_jax.networks.repetition import traced_once
from omnistvg_jax.ops.fusion import computed_once


class FrozenNorm(nn.Module):
    """Frozen batch norm. Returns the scale and shift that its stored statistics amount to."""

    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, channels: int) -> tuple[jax.Array, jax.Array]:
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        mean = self.param("mean", nn.initializers.zeros, (channels,))
        variance = self.param("variance", nn.initializers.ones, (channels,))
        scale = scale * jax.lax.rsqrt(variance + 1e-5)
        return scale, bias - mean * scale


class ConvNorm(nn.Module):
    """A convolution with its frozen batch norm folded in."""

    channels: int
    size: int
    stride: int = 1
    initial_scale: float = 1.0
    dtype: jax.typing.DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.channels)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        scale, shift = FrozenNorm(self.initial_scale, name="norm")(self.channels)
        kernel = (kernel * scale).astype(self.dtype)
        if self.size == 1:  # As a matrix product, whose gradient is much faster on a CPU.
            x = flat_matmul(x[:, :: self.stride, :: self.stride], kernel[0, 0])
        else:
            x = convolve(x, kernel, self.stride)
        return x + shift.astype(self.dtype)


class Bottleneck(nn.Module):
    width: int
    stride: int
    residual_scale: float
    dtype: jax.typing.DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(ConvNorm, dtype=self.dtype)
        y = nn.relu(conv(self.width, 1, name="conv1")(x))
        y = nn.relu(conv(self.width, 3, self.stride, name="conv2")(y))
        y = conv(4 * self.width, 1, initial_scale=self.residual_scale, name="conv3")(y)
        if x.shape != y.shape:
            x = conv(4 * self.width, 1, self.stride, name="shortcut")(x)
        return computed_once(nn.relu(x + y))


class ResNet(nn.Module):
    """`depths` is (3, 4, 6, 3) for ResNet-50 and (3, 4, 23, 3) for ResNet-101."""

    depths: Sequence[int]
    width: int = 64
    dtype: jax.typing.DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps normalised images [B, H, W, 3] to the last stage's map [B, h, w, D]."""
        x = ConvNorm(self.width, 7, 2, dtype=self.dtype, name="stem")(images.astype(self.dtype))
        x = nn.max_pool(nn.relu(x), (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        # Frozen norms cannot adapt, so random weights need scaled-down residual branches.
        residual_scale = sum(self.depths) ** -0.5
        block_type = traced_once(self, nn.remat(Bottleneck) if self.remat else Bottleneck)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"stage{stage + 1}_{block}"
                layer = block_type(
                    self.width << stage, stride, residual_scale, self.dtype, name=name
                )
                x = layer(x)
        return x
