"""The multi-layer perceptron of the prediction heads."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.layers import dense


class MLP(nn.Module):
    """ReLU layers as wide as the input, then a float32 output layer."""

    outputs: int
    layers: int
    dropout: float = 0.0
    output_kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    output_bias: float = 0.0
    dtype: jax.typing.DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        for index in range(self.layers - 1):
            x = nn.relu(dense(x.shape[-1], dtype=self.dtype, name=f"layer_{index}")(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return dense(
            self.outputs,
            dtype=jnp.float32,
            kernel_init=self.output_kernel_init,
            bias_init=nn.initializers.constant(self.output_bias),
            name="output",
        )(x)
