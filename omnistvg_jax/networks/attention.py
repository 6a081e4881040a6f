"""Attention, and the post-norm residual blocks that every transformer here is made of."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

# Finite, so that a row with no real key (a padded video) gives no NaN.
MASKED_LOGIT = -1e9
_MOST_GROUPS = 16
_FEWEST_FUSED_QUERIES = 128
_MOST_LOGITS = 2**27


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """The sizes that the blocks of one transformer share."""

    width: int
    heads: int
    feedforward: int
    dropout: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dtype: jax.typing.DTypeLike = jnp.float32
    fused: bool = False  # Use cuDNN's kernel wherever it fits.
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    halved: bool = False  # Products take bfloat16 and give float32, which some CPUs do faster.

    def dense(self, features: int, name: str) -> nn.Dense:
        product = _halved_product if self.halved else None
        return nn.Dense(
            features, dtype=self.dtype, kernel_init=self.kernel_init, dot_general=product, name=name
        )


def _halved_product(x: jax.Array, kernel: jax.Array, axes: Any, **_: Any) -> jax.Array:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return jax.lax.dot_general(x, kernel, axes, preferred_element_type=jnp.float32)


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
        groups: jax.Array | None = None,
        positions: tuple[jax.Array, jax.Array] | None = None,
        train: bool = False,
    ) -> jax.Array:
        """Maps a query [..., Q, D] and a key and value [..., S, D] to [..., Q, D].

        Args:
            mask: broadcasts to [..., 1, Q, S].
            bias: [heads, Q, S].
            groups: [..., S] labels below 16, for self-attention among tokens of one label.
            positions: codes of the queries and of the keys, to be projected and compared apart.
        """
        spec = self.spec

        def heads(x: jax.Array, name: str) -> jax.Array:
            return spec.dense(spec.width, name)(x).reshape(*x.shape[:-1], spec.heads, -1)

        depth, queries, keys = spec.width // spec.heads, query.shape[-2], key.shape[-2]
        asked, offered = heads(query, "query"), heads(key, "key")
        if positions is not None:
            asked = jnp.concatenate([asked, heads(positions[0], "query_position")], -1)
            offered = jnp.concatenate([offered, heads(positions[1], "key_position")], -1)
        split = asked * asked.shape[-1] ** -0.5, offered, heads(value, "value")
        if spec.halved:
            split = jax.tree.map(lambda x: x.astype(jnp.bfloat16), split)
        fits = depth % 8 == queries % 2 == keys % 2 == 0 and depth + _MOST_GROUPS <= 128
        # JAX offers the kernel without dropout only.
        if (
            spec.fused
            and fits
            and positions is None
            and queries >= _FEWEST_FUSED_QUERIES
            and not (train and spec.dropout)
        ):
            mixed = _fused_attention(*split, mask, bias, groups)
        elif groups is not None and not (train and spec.dropout):
            mixed = _window_attention(*split, mask, bias, groups)
        else:
            dropout = nn.Dropout(spec.dropout, deterministic=not train)
            mixed = _plain_attention(*split, mask, bias, groups, dropout)
        return spec.dense(spec.width, "output")(mixed.reshape(*query.shape[:-1], spec.width))


def _plain_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    groups: jax.Array | None,
    dropout: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))
    logits = jnp.einsum("...qd,...sd->...qs", query, key, preferred_element_type=jnp.float32)
    if bias is not None:
        logits += bias
    if mask is not None:
        logits += jnp.where(mask, 0.0, MASKED_LOGIT)
    if groups is not None:
        together = groups[..., None, :, None] == groups[..., None, None, :]
        logits += jnp.where(together, 0.0, MASKED_LOGIT)
    # A softmax that divides after the product, where there are fewer numbers.
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    mixed = jnp.matmul(
        dropout(weights.astype(value.dtype)), value, preferred_element_type=jnp.float32
    )
    return (mixed / weights.sum(-1, keepdims=True)).astype(value.dtype).swapaxes(-2, -3)


def _window_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    groups: jax.Array,
) -> jax.Array:
    """Takes a long video's windows, the second axis, in turns: their logits would fill a TPU."""
    windows, logits = query.shape[1], math.prod(query.shape[1:-1]) * key.shape[-3]
    if logits <= _MOST_LOGITS or mask is not None:
        return _plain_attention(query, key, value, mask, bias, groups, lambda x: x)
    turns = next(
        n for n in range(min(-(-logits // _MOST_LOGITS), windows), windows + 1) if windows % n == 0
    )

    def attend(parts: list[jax.Array]) -> jax.Array:
        return _plain_attention(parts[0], parts[1], parts[2], None, bias, parts[3], lambda x: x)

    parts = [
        x.reshape(len(x), turns, -1, *x.shape[2:]).swapaxes(0, 1)
        for x in (query, key, value, groups)
    ]
    return jax.lax.map(jax.checkpoint(attend), parts).swapaxes(0, 1).reshape(query.shape)


def _fused_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    groups: jax.Array | None,
) -> jax.Array:
    *leading, queries, heads, depth = query.shape
    if groups is not None:
        # As a mask, the groups would make cuDNN's bias as large as all the logits. As more
        # channels, they raise each logit within a group by 256, which leaves the others no weight.
        code = 16 * jax.nn.one_hot(groups[..., None], _MOST_GROUPS, dtype=query.dtype)
        code = jnp.broadcast_to(code, (*leading, queries, heads, _MOST_GROUPS))
        query, key, value = (jnp.concatenate([x, code], -1) for x in (query, key, value))
    if mask is not None:
        mask = jax.lax.collapse(
            jnp.broadcast_to(mask, (*leading, 1, queries, key.shape[-3])), 0, -3
        )
    mixed = jax.nn.dot_product_attention(
        jax.lax.collapse(query, 0, -3),
        jax.lax.collapse(key, 0, -3),
        jax.lax.collapse(value, 0, -3),
        bias=None if bias is None else bias[None].astype(query.dtype),
        mask=mask,
        scale=1.0,
        implementation="cudnn",
    )
    return mixed.reshape(query.shape)[..., :depth]


class AttentionBlock(nn.Module):
    """Attends from `x` to `memory`, or to itself. Position codes go to queries and keys only."""

    spec: BlockSpec
    add_positions: bool = True  # If not, they get channels of their own, as in DAB-DETR.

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
        value = x if memory is None else memory
        codes = jnp.asarray(position, x.dtype), jnp.asarray(memory_position, value.dtype)
        query, key = x, value
        if self.add_positions:
            query = x + codes[0]
            key = query if memory is None else memory + codes[1]
        mask = None if key_mask is None else key_mask[..., None, None, :]
        update = Attention(self.spec, name="attention")(
            query,
            key,
            value,
            mask=mask,
            positions=None if self.add_positions else codes,
            train=train,
        )
        update = nn.Dropout(self.spec.dropout, deterministic=not train)(update)
        return layer_norm(self.spec.dtype, "norm")(x + update)


class FeedForwardBlock(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True  # DETR drops hidden units; RoBERTa does not.

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        spec = self.spec
        dropout = nn.Dropout(spec.dropout, deterministic=not train)
        hidden = spec.activation(spec.dense(spec.feedforward, "hidden")(x))
        if self.drop_hidden:
            hidden = dropout(hidden)
        update = dropout(spec.dense(spec.width, "output")(hidden))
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
