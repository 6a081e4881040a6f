"""A ReLU, biases and a layer norm whose gradients take fewer kernels than JAX's own."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """Its gradient reads the result, so a GPU can fuse it into the product that comes before."""
    return jnp.maximum(x, 0)


# XLA would rewrite `y > 0` to read the input.
relu.defjvps(lambda slope, y, _: jax.lax.select(y == 0, jnp.zeros_like(slope), slope))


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


@jax.custom_vjp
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


@jax.custom_vjp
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
