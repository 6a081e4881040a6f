"""A GRU with the parameters of Flax's `GRUCell`, and one product in its loop in place of six."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Gru(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        """Maps [B, T, D] to the state [B, D] after each row's first `lengths` steps."""
        width, x = x.shape[-1], x.swapaxes(0, 1)
        given = [nn.Dense(width, name=f"i{gate}")(x) for gate in "rzn"]
        own = [_Recurrent(gate == "n", name=f"h{gate}")(width) for gate in "rzn"]
        kernel, bias = (jnp.concatenate(three, -1) for three in zip(*own, strict=True))

        def step(state: jax.Array, now: tuple) -> tuple[jax.Array, None]:
            (reset, keep, new), is_real = now
            of_reset, of_keep, of_new = jnp.split(state @ kernel + bias, 3, -1)
            new = jnp.tanh(new + nn.sigmoid(reset + of_reset) * of_new)
            keep = jnp.where(is_real[:, None], nn.sigmoid(keep + of_keep), 1)
            return (1 - keep) * new + keep * state, None

        is_real = jnp.arange(len(x))[:, None] < lengths
        return jax.lax.scan(step, jnp.zeros_like(x[0]), (given, is_real))[0]


class _Recurrent(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, width: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", nn.initializers.orthogonal(), (width, width))
        if not self.use_bias:
            return kernel, jnp.zeros(width)
        return kernel, self.param("bias", nn.initializers.zeros, (width,))
