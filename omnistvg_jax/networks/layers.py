"""Dense layers, convolutions and layer norms.

`flat_matmul` and `convolve` give the results of JAX's own operations, with gradients that make the
training step faster on a CPU. tests/benchmark/custom_ops.py measures by how much.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def layer_norm(dtype: jax.typing.DTypeLike, name: str) -> nn.LayerNorm:
    """Returns Flax's layer norm with PyTorch's epsilon."""
    return nn.LayerNorm(epsilon=1e-5, dtype=dtype, name=name)


def flat_matmul(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """Returns `x @ kernel`. Merging the leading axes saves a copy in the kernel's gradient."""
    return (jax.lax.collapse(x, 0, -1) @ kernel).reshape(*x.shape[:-1], -1)


def bfloat16_matmul(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """Returns `x @ kernel` in float32 from factors in bfloat16, which some CPUs do faster."""
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)


def dense(features: int, **options: Any) -> nn.Dense:
    return nn.Dense(features, dot_general=flat_matmul, **options)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves [B, H, W, C] with a square kernel of odd size, padding by half of that size."""
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)


@functools.partial(jax.jit, static_argnums=0)
def _convolve_backward(stride: int, inputs: tuple, cotangent: jax.Array) -> tuple:
    """On a CPU, the kernel's gradient is computed as one matmul over image patches (im2col)."""
    x, kernel = inputs
    size, (height, width) = len(kernel), x.shape[1:3]

    def default() -> jax.Array:
        return jax.linear_transpose(lambda k: _convolve(x, k, stride), kernel)(cotangent)[0]

    def im2col() -> jax.Array:
        # The zero depends on the cotangent, or XLA would build all layers' patches in advance.
        zero, margin = 0 * cotangent[0, 0, 0, 0], (size // 2, size // 2, 0)
        padded = jax.lax.pad(x, zero, [(0, 0, 0), margin, margin, (0, 0, 0)])
        shifted = [
            padded[:, top : top + height : stride, left : left + width : stride]
            for top, left in np.ndindex(size, size)
        ]
        patches = jax.lax.collapse(jnp.concatenate(shifted, -1), 0, 3)
        return (patches.T @ jax.lax.collapse(cotangent, 0, 3)).reshape(kernel.shape)

    (x_gradient,) = jax.linear_transpose(lambda x: _convolve(x, kernel, stride), x)(cotangent)
    return x_gradient, jax.lax.platform_dependent(cpu=im2col, default=default)


convolve = jax.custom_vjp(_convolve, nondiff_argnums=(2,))
convolve.defvjp(lambda x, k, stride: (_convolve(x, k, stride), (x, k)), _convolve_backward)
