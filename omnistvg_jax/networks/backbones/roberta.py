"""RoBERTa's encoder, without its pooler."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.attention import BlockSpec, EncoderLayer
from omnistvg_jax.networks.layers import layer_norm
from omnistvg_jax.networks.repetition import traced_once

MAX_TOKENS = 512
_FIRST_POSITION = 2  # RoBERTa counts positions on from its padding token's id.


class Roberta(nn.Module):
    """Always computes in float32, because a sentence has too few tokens to gain from bfloat16."""

    vocabulary: int = 50265
    width: int = 768
    layers: int = 12
    heads: int = 12
    dropout: float = 0.1
    fused: bool = False  # Has no effect, since cuDNN's attention needs bfloat16.

    @nn.compact
    def __call__(self, tokens: jax.Array, mask: jax.Array, *, train: bool = False) -> jax.Array:
        """Maps token ids [B, L], padded at the end, to features [B, L, D]."""
        embed = functools.partial(
            nn.Embed, features=self.width, embedding_init=nn.initializers.normal(0.02)
        )
        positions = jnp.arange(tokens.shape[1]) + _FIRST_POSITION
        x = (
            embed(self.vocabulary, name="words")(jnp.where(mask, tokens, 0))
            + embed(MAX_TOKENS + _FIRST_POSITION, name="positions")(positions)
            + embed(1, name="types")(jnp.zeros_like(positions))
        )
        x = nn.Dropout(self.dropout, deterministic=not train)(layer_norm(x.dtype, "norm")(x))
        gelu = functools.partial(nn.gelu, approximate=False)
        spec = BlockSpec(self.width, self.heads, 4 * self.width, self.dropout, gelu)
        layer_type = traced_once(self, EncoderLayer, has_dropout=train and self.dropout > 0)
        for index in range(self.layers):
            layer = layer_type(spec, drop_hidden=False, name=f"layer_{index}")
            x = layer(x, 0.0, mask, train=train)
        return x
