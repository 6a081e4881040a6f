"""Attention, and the post-norm residual blocks that every transformer here is made of."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks import attention_kernels as kernels
from omnistvg_jax.networks.layers import LayerNorm, add_biases, flat_product, relu

MASKED_LOGIT = kernels.MASKED_LOGIT
_GROUP_CHANNELS = 8  # Four hold a label's bits and the others 1; cuDNN takes eights.
_FEWEST_FUSED_QUERIES = 128
_Heads = tuple[jax.Array, jax.Array, jax.Array]  # Queries, keys and values.


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """The sizes that the blocks of one transformer share."""

    width: int
    heads: int
    feedforward: int
    dropout: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = relu
    dtype: jax.typing.DTypeLike = jnp.float32
    fused: bool = False  # Use cuDNN's kernel wherever it fits.
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    spelled_out: bool = False  # Attention uses no matrix products.
    bfloat16_matmuls: bool = (
        False  # Products take bfloat16 and give float32, which some CPUs do faster.
    )

    def for_few_tokens(self) -> "BlockSpec":
        """Rounding the weights to bfloat16 and back would take more kernels than the products."""
        return dataclasses.replace(self, dtype=jnp.float32, fused=False, spelled_out=self.fused)

    @property
    def product(self) -> Callable[..., jax.Array]:
        return _halved_product if self.bfloat16_matmuls else _full_product

    def dense(self, features: int, name: str) -> nn.Dense:
        return nn.Dense(
            features,
            dtype=self.dtype,
            kernel_init=self.kernel_init,
            dot_general=self.product,
            name=name,
        )


def _full_product(x: jax.Array, kernel: jax.Array, _axes: Any, **_: Any) -> jax.Array:
    return flat_product(x, kernel)


def _halved_product(x: jax.Array, kernel: jax.Array, axes: Any, **_: Any) -> jax.Array:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return jax.lax.dot_general(x, kernel, axes, preferred_element_type=jnp.float32)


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
        spec, dropping = self.spec, bool(train and self.spec.dropout)
        depth, queries, keys = spec.width // spec.heads, query.shape[-2], key.shape[-2]
        fits = depth % 8 == queries % 2 == keys % 2 == 0 and depth + _GROUP_CHANNELS <= 128
        fused = spec.fused and fits and queries >= _FEWEST_FUSED_QUERIES and positions is None
        if fused and groups is not None and not dropping:
            return self._fused_in_groups(query, mask, bias, groups)
        heads, dropout = self._heads(query, key, value, positions), None
        if dropping:
            ones = jnp.ones((*query.shape[:-2], spec.heads, queries, keys), spec.dtype)
            dropout = nn.Dropout(spec.dropout, deterministic=False)(ones)
        if groups is not None or bias is not None or not (fused or spec.spelled_out):
            mixed = self._plain(heads, mask, bias, groups, dropout)
        elif fused:
            kept, (asked, offered, values) = None if dropout is None else dropout > 0, heads
            values /= 1 - dropping * spec.dropout
            mixed = kernels.fused(asked, offered, values, mask, None, depth**-0.5, kept)
        else:
            mixed = kernels.spelled_out(*heads, mask, dropout)
        return spec.dense(spec.width, "output")(mixed.reshape(*query.shape[:-1], spec.width))

    @nn.nowrap
    def _plain(
        self,
        heads: _Heads,
        mask: jax.Array | None,
        bias: jax.Array | None,
        groups: jax.Array | None,
        dropout: jax.Array | None,
    ) -> jax.Array:
        (query, key, value), dtype = (
            heads,
            jnp.bfloat16 if self.spec.bfloat16_matmuls else self.spec.dtype,
        )
        query, key, value = (x.astype(dtype) for x in (query * query.shape[-1] ** -0.5, key, value))
        if groups is not None and mask is None and dropout is None:
            return kernels.in_turns(query, key, value, bias, groups)
        return kernels.plain(query, key, value, mask, bias, groups, dropout)

    @nn.nowrap
    def _heads(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        positions: tuple[jax.Array, jax.Array] | None,
    ) -> _Heads:
        """A memory that comes in bfloat16 is projected in it, as it has many more tokens."""
        spec, products, biases = self.spec, [], []
        given = {"query": query, "key": key, "value": value}
        if positions is not None:
            given |= {"query_position": positions[0], "key_position": positions[1]}
        for name, x in given.items():
            kernel, bias = _Weights(spec, name=name)(x.shape[-1])
            dtype = x.dtype if x.dtype == jnp.bfloat16 else spec.dtype
            axes = ((x.ndim - 1,), (0,)), ((), ())
            products.append(spec.product(x.astype(dtype), kernel.astype(dtype), axes))
            biases.append(bias)
        query, key, value, *codes = (
            y.reshape(*y.shape[:-1], spec.heads, -1) for y in add_biases(products, biases)
        )
        if codes:
            query, key = (jnp.concatenate(two, -1) for two in zip((query, key), codes, strict=True))
        return query, key, value

    @nn.nowrap
    def _fused_in_groups(
        self, x: jax.Array, mask: jax.Array | None, bias: jax.Array | None, groups: jax.Array
    ) -> jax.Array:
        """As a mask, the groups would make cuDNN's bias as large as all the logits.

        As more channels, they put each logit within a group 128 or more above the others. Widened
        weights carry them into each head and drop them again, so that no head is copied.
        """
        spec, extra = self.spec, _GROUP_CHANNELS
        depth, channels = spec.width // spec.heads, jnp.arange(extra)
        code = jnp.where(channels < 4, 8 - 16 * (groups[..., None] >> channels & 1), 1)
        x = jnp.concatenate([x, code.astype(x.dtype)], -1)
        carry = jnp.pad(jnp.eye(extra)[:, None], ((spec.width, 0), (0, 0), (depth, 0)))

        def heads(name: str, scale: float = 1.0) -> jax.Array:
            kernel, shift = _Weights(spec, name=name)(spec.width)
            # The last channel, a 1, takes the bias.
            kernel = scale * jnp.vstack([kernel, jnp.zeros((extra - 1, spec.width)), shift])
            kernel = jnp.pad(kernel.reshape(-1, spec.heads, depth), ((0, 0), (0, 0), (0, extra)))
            y = x @ jax.lax.collapse(kernel + carry, 1).astype(x.dtype)
            return y.reshape(*x.shape[:-1], spec.heads, -1)

        mixed = kernels.fused(
            heads("query", depth**-0.5), heads("key"), heads("value"), mask, bias, 1
        )
        kernel, shift = (w.astype(x.dtype) for w in _Weights(spec, name="output")(spec.width))
        kernel = jnp.pad(kernel.reshape(spec.heads, depth, -1), ((0, 0), (0, extra), (0, 0)))
        return jax.lax.collapse(mixed, -2) @ kernel.reshape(-1, spec.width) + shift


class _Weights(nn.Module):
    """The parameters of a `BlockSpec.dense` to the width."""

    spec: BlockSpec

    @nn.compact
    def __call__(self, inputs: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", self.spec.kernel_init, (inputs, self.spec.width))
        return kernel, self.param("bias", nn.initializers.zeros, (self.spec.width,))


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
        return LayerNorm(self.spec.dtype, name="norm")(x + update)

    def weights(self, x: jax.Array, position: jax.Array | float, key_mask: jax.Array) -> jax.Array:
        """After a call without a memory, returns its weights [..., Q, Q]: the heads' mean."""
        own, shape = self.variables["params"]["attention"], (*x.shape[:-1], self.spec.heads, -1)
        query, key = (
            ((x + position) @ own[name]["kernel"] + own[name]["bias"]).reshape(shape)
            for name in ("query", "key")
        )
        return nn.dot_product_attention_weights(query, key, mask=key_mask[..., None, None, :]).mean(
            -3
        )


class FeedForwardBlock(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True  # DETR drops hidden units; RoBERTa does not.

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        spec = self.spec
        dropout = nn.Dropout(spec.dropout, deterministic=not train)
        hidden = spec.dense(spec.feedforward, "hidden")(x)
        if not (self.drop_hidden and train and spec.dropout):
            hidden = spec.activation(hidden)
        elif spec.activation is relu and (spec.fused or spec.spelled_out):
            # The gradient then needs no second mask, which pays on a GPU and costs on a CPU.
            dropped = jnp.where(dropout(jnp.ones_like(hidden)) > 0, 0, -jnp.inf)
            hidden = relu(hidden / (1 - spec.dropout) + dropped)
        else:
            hidden = dropout(spec.activation(hidden))
        update = dropout(spec.dense(spec.width, "output")(hidden))
        return LayerNorm(spec.dtype, name="norm")(x + update)


class EncoderLayer(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True

    @nn.compact
    def __call__(
        self, x: jax.Array, position: jax.Array | float, key_mask: jax.Array, *, train: bool
    ) -> jax.Array:
        x = AttentionBlock(self.spec, name="self")(x, position, key_mask=key_mask, train=train)
        return FeedForwardBlock(self.spec, self.drop_hidden, name="feedforward")(x, train=train)
