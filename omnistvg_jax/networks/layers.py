"""A ReLU, products, biases and a layer norm whose gradients are cheaper than JAX's own."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks.own_gradients import CustomVjp


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """Its gradient reads the result, so a GPU can fuse it into the product that comes before."""
    return jnp.maximum(x, 0)


# XLA would rewrite `y > 0` to read the input.
relu.defjvps(lambda slope, y, _: jax.lax.select(y == 0, jnp.zeros_like(slope), slope))


def flat_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """With more leading axes than one, a CPU would copy the slope for the kernel's gradient."""
    return (jax.lax.collapse(x, 0, -1) @ kernel).reshape(*x.shape[:-1], -1)


def _convolved(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Maps [B, H, W, C] by a square kernel of odd size, padded by half of it."""
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)


@functools.partial(jax.jit, static_argnums=0)
def _of_convolution(stride: int, saved: tuple, slope: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A CPU finds the kernel's gradient twice as fast from patches, as a matrix product."""
    x, kernel = saved
    size, (height, width) = len(kernel), x.shape[1:3]

    def as_convolution() -> jax.Array:
        return jax.linear_transpose(lambda kernel: _convolved(x, kernel, stride), kernel)(slope)[0]

    def as_product() -> jax.Array:
        # It waits for the slope, or XLA would make every layer's patches early and hold them all.
        zero, margin = 0 * slope[0, 0, 0, 0], (size // 2, size // 2, 0)
        padded = jax.lax.pad(x, zero, [(0, 0, 0), margin, margin, (0, 0, 0)])
        taps = [
            padded[:, top : top + height : stride, left : left + width : stride]
            for top, left in np.ndindex(size, size)
        ]
        patches, slopes = (jax.lax.collapse(y, 0, 3) for y in (jnp.concatenate(taps, -1), slope))
        return (patches.T @ slopes).reshape(kernel.shape)

    (of_x,) = jax.linear_transpose(lambda x: _convolved(x, kernel, stride), x)(slope)
    return of_x, jax.lax.platform_dependent(cpu=as_product, default=as_convolution)


convolve = CustomVjp(_convolved, nondiff_argnums=(2,))
convolve.defvjp(lambda *given: (_convolved(*given), given[:2]), _of_convolution)


def _column_sums(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Sums over all axes but the last. A GPU does that for all of them in one kernel."""
    wide, axes = [x.astype(jnp.float32) for x in arrays], tuple(range(arrays[0].ndim - 1))

    def apart(*wide: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(x.sum(axes) for x in wide)

    def together(*wide: jax.Array) -> tuple[jax.Array, ...]:
        zeros = (np.float32(0),) * len(wide)
        return jax.lax.reduce(wide, zeros, lambda a, b: tuple(map(jax.lax.add, a, b)), axes)

    if all(x.dtype != jnp.float32 for x in arrays):  # That kernel would need widened copies.
        return apart(*wide)
    return jax.lax.platform_dependent(*wide, cuda=together, default=apart)


@CustomVjp
def add_biases(arrays: list[jax.Array], biases: list[jax.Array]) -> list[jax.Array]:
    return [x + bias.astype(x.dtype) for x, bias in zip(arrays, biases, strict=True)]


@jax.jit
def _of_biases(_: None, slopes: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
    groups = itertools.groupby(slopes := jax.lax.optimization_barrier(slopes), jnp.shape)
    return slopes, [total for _, alike in groups for total in _column_sums(*alike)]


add_biases.defvjp(lambda *given: (add_biases(*given), None), _of_biases)


def _standardized(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    centred = x - x.mean(-1, jnp.float32, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)  # PyTorch's epsilon.
    return centred * factor, factor


@CustomVjp
def _normalize(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return _standardized(x)[0] * scale + bias


@jax.jit
def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, tuple]:
    normal, factor = _standardized(x)
    normal = jax.lax.optimization_barrier(normal.astype(x.dtype))  # Or each user would redo it.
    return normal * scale + bias, (normal, factor, scale)


@jax.jit
def _backward(saved: tuple, slope: jax.Array) -> tuple[jax.Array, ...]:
    normal, factor, scale = saved
    mean, scaled = functools.partial(jnp.mean, axis=-1, keepdims=True), slope * scale
    of_x = factor * (scaled - mean(scaled) - normal * mean(scaled * normal))
    return of_x.astype(normal.dtype), *_column_sums(slope * normal, slope)


_normalize.defvjp(_forward, _backward)


class LayerNorm(nn.Module):
    dtype: jax.typing.DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return _normalize(x, scale, bias).astype(self.dtype)
