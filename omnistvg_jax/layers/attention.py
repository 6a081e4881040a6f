"""Attention, and the post-norm residual blocks that every transformer here is made of."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

# Finite, so that a row with no real key (a padded video) gives no NaN.
MASKED_LOGIT = -1e9


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """The sizes that the blocks of one transformer share."""

    width: int
    heads: int
    feedforward: int
    dropout: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dtype: jax.typing.DTypeLike = jnp.float32


def layer_norm(dtype: jax.typing.DTypeLike, name: str) -> nn.LayerNorm:
    """A layer norm with PyTorch's epsilon, which pretrained weights expect."""
    return nn.LayerNorm(epsilon=1e-5, dtype=dtype, name=name)


class Attention(nn.Module):
    """Multi-head attention over the second-last axis, with a float32 softmax."""

    spec: BlockSpec

    @nn.compact
    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        *,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        train: bool = False,
    ) -> jax.Array:
        """Takes [..., Q, D] and twice [..., S, D]; mask and bias broadcast to [..., heads, Q, S]."""
        spec = self.spec
        dense = functools.partial(nn.Dense, spec.width, dtype=spec.dtype)

        def heads(x: jax.Array, name: str) -> jax.Array:
            return dense(name=name)(x).reshape(*x.shape[:-1], spec.heads, -1).swapaxes(-2, -3)

        scaled = heads(query, "query") * (spec.width // spec.heads) ** -0.5
        logits = jnp.einsum(
            "...qd,...sd->...qs", scaled, heads(key, "key"), preferred_element_type=jnp.float32
        )
        if bias is not None:
            logits += bias
        if mask is not None:
            logits += jnp.where(mask, 0.0, MASKED_LOGIT)
        weights = nn.softmax(logits).astype(spec.dtype)
        weights = nn.Dropout(spec.dropout, deterministic=not train)(weights)
        mixed = (weights @ heads(value, "value")).swapaxes(-2, -3)
        return dense(name="output")(mixed.reshape(*query.shape[:-1], spec.width))


class AttentionBlock(nn.Module):
    """Attends from `x` to `memory`, or to itself. Position codes go to queries and keys only."""

    spec: BlockSpec

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        position: jax.Array | float = 0.0,
        *,
        memory: jax.Array | None = None,
        memory_position: jax.Array | float = 0.0,
        key_mask: jax.Array | None = None,
        train: bool = False,
    ) -> jax.Array:
        """Maps [..., Q, D] to [..., Q, D]; `key_mask` broadcasts to [..., keys]."""
        query = x + jnp.asarray(position, x.dtype)
        key, value = query, x
        if memory is not None:
            key, value = memory + jnp.asarray(memory_position, memory.dtype), memory
        mask = None if key_mask is None else key_mask[..., None, None, :]
        update = Attention(self.spec, name="attention")(query, key, value, mask=mask, train=train)
        update = nn.Dropout(self.spec.dropout, deterministic=not train)(update)
        return layer_norm(self.spec.dtype, "norm")(x + update)


class FeedForwardBlock(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True  # DETR drops hidden units; RoBERTa does not.

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        spec = self.spec
        dropout = nn.Dropout(spec.dropout, deterministic=not train)
        hidden = spec.activation(nn.Dense(spec.feedforward, dtype=spec.dtype, name="hidden")(x))
        if self.drop_hidden:
            hidden = dropout(hidden)
        update = dropout(nn.Dense(spec.width, dtype=spec.dtype, name="output")(hidden))
        return layer_norm(spec.dtype, "norm")(x + update)


class EncoderLayer(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True

    @nn.compact
    def __call__(
        self, x: jax.Array, position: jax.Array | float, key_mask: jax.Array, *, train: bool
    ) -> jax.Array:
        x = AttentionBlock(self.spec, name="self")(x, position, key_mask=key_mask, train=train)
        return FeedForwardBlock(self.spec, self.drop_hidden, name="feedforward")(x, train=train)
