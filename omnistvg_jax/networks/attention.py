"""Multi-head attention, and the post-norm residual blocks of a transformer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.core.arrays import ATTENTION
from omnistvg_jax.networks import attention_kernels as kernels
from omnistvg_jax.networks import layers

MASKED_LOGIT = kernels.MASKED_LOGIT
_MIN_CUDNN_QUERIES = 128
_GROUP_CHANNELS = 8  # A group label has four bits, and cuDNN needs a depth that is a multiple of 8.
_MAX_CUDNN_DEPTH = 128 - _GROUP_CHANNELS


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """The sizes and the precision that the blocks of one transformer share."""

    width: int
    heads: int
    feedforward: int
    dropout: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dtype: jax.typing.DTypeLike = jnp.float32
    fused: bool = False  # Use cuDNN's attention for the shapes that it supports.
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    bfloat16_matmuls: bool = False  # Multiply in bfloat16, and keep the activations in float32.

    @property
    def matmul_dtype(self) -> jax.typing.DTypeLike:
        return jnp.bfloat16 if self.bfloat16_matmuls else self.dtype

    def for_few_tokens(self) -> "BlockSpec":
        """Returns the spec in float32. With few tokens, casting the weights does not pay off."""
        return dataclasses.replace(self, dtype=jnp.float32, fused=False)

    def dense(self, features: int, name: str, *, use_bias: bool = True) -> nn.Dense:
        return nn.Dense(
            features,
            use_bias=use_bias,
            dtype=self.dtype,
            kernel_init=self.kernel_init,
            dot_general=layers.bfloat16_matmul if self.bfloat16_matmuls else layers.flat_matmul,
            name=name,
        )


class Attention(nn.Module):
    """Multi-head attention over the second-last axis, with a float32 softmax."""

    spec: BlockSpec
    return_weights: bool = False  # Return the weights [..., heads, Q, S] instead of the output.
    output_width: int | None = None  # If it differs from the width of all the heads.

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
            bias: [heads, Q, S], added to the logits.
            groups: [B, windows, S] labels below 16. A token attends only to those with its own
                label. This is for Video Swin's self-attention, which has no mask and no dropout.
            positions: position embeddings of the queries and of the keys. They get projections
                of their own, which are concatenated to each head.
        """
        spec, shape = self.spec, query.shape[:-1]
        depth, queries, keys = spec.width // spec.heads, query.shape[-2], key.shape[-2]
        supported = depth % 8 == queries % 2 == keys % 2 == 0 and depth <= _MAX_CUDNN_DEPTH
        use_cudnn = spec.fused and supported and queries >= _MIN_CUDNN_QUERIES and not positions
        assert groups is None or (mask is None and not train)
        if groups is not None and use_cudnn:
            return self._cudnn_in_groups(query, bias, groups)

        query, key = self._project(query, "query"), self._project(key, "key")
        value = self._project(value, "value")
        if positions is not None:
            query = jnp.concatenate([query, self._project(positions[0], "query_position")], -1)
            key = jnp.concatenate([key, self._project(positions[1], "key_position")], -1)
        dtype = spec.matmul_dtype
        query, key, value = (x.astype(dtype) for x in (query * query.shape[-1] ** -0.5, key, value))
        dropout = None
        if train and spec.dropout:
            ones = jnp.ones((*shape[:-1], spec.heads, queries, keys), spec.dtype)
            dropout = nn.Dropout(spec.dropout, deterministic=False)(ones)
        if self.return_weights:
            return kernels.explicit(query, key, value, mask, bias)[1]
        if groups is None and self.is_mutable_collection(ATTENTION) and not self.is_initializing():
            self.sow(ATTENTION, "weights", kernels.explicit(query, key, value, mask, bias)[1])
        if groups is not None:
            output = kernels.explicit_in_groups(query, key, value, bias, groups)
        elif not use_cudnn or bias is not None:
            output, _ = kernels.explicit(query, key, value, mask, bias, dropout)
        elif dropout is None:
            output = kernels.cudnn(query, key, value, mask, None)
        else:
            output = kernels.cudnn(query, key, value / (1 - spec.dropout), mask, None, dropout > 0)
        output = output.reshape(*shape, spec.width)
        return spec.dense(self.output_width or spec.width, "output")(output)

    @nn.nowrap
    def _project(self, x: jax.Array, name: str) -> jax.Array:
        """Splits into heads. A float32 decoder projects its long bfloat16 memory in bfloat16."""
        spec = self.spec
        if x.dtype == jnp.bfloat16:
            spec = dataclasses.replace(spec, dtype=x.dtype)
        return spec.dense(spec.width, name)(x).reshape(*x.shape[:-1], spec.heads, -1)

    @nn.nowrap
    def _cudnn_in_groups(
        self, x: jax.Array, bias: jax.Array | None, groups: jax.Array
    ) -> jax.Array:
        """Applies `groups` without a mask, which for cuDNN would be as large as all the logits.

        The bits of each label become extra channels of +8 or -8 in the queries and keys, which puts
        the logits within a group at least 128 above all others. The projection kernels are padded
        to pass these channels to every head, which moves less memory than a concatenation.
        """
        spec, extra = self.spec, _GROUP_CHANNELS
        depth, channels = spec.width // spec.heads, jnp.arange(extra)
        signs = jnp.where(channels < 4, 8 - 16 * (groups[..., None] >> channels & 1), 1)
        x = jnp.concatenate([x, signs.astype(x.dtype)], -1)
        identity = jnp.pad(jnp.eye(extra)[:, None], ((spec.width, 0), (0, 0), (depth, 0)))

        def project(name: str, scale: float = 1.0) -> jax.Array:
            kernel, shift = _DenseParams(spec, name=name)()
            # The last channel is always 1, so the last row acts as the bias.
            kernel = scale * jnp.vstack([kernel, jnp.zeros((extra - 1, spec.width)), shift])
            kernel = jnp.pad(kernel.reshape(-1, spec.heads, depth), ((0, 0), (0, 0), (0, extra)))
            y = x @ jax.lax.collapse(kernel + identity, 1).astype(x.dtype)
            return y.reshape(*x.shape[:-1], spec.heads, -1)

        y = kernels.cudnn(
            project("query", depth**-0.5), project("key"), project("value"), None, bias
        )
        kernel, shift = (w.astype(x.dtype) for w in _DenseParams(spec, name="output")())
        kernel = jnp.pad(kernel.reshape(spec.heads, depth, -1), ((0, 0), (0, extra), (0, 0)))
        return jax.lax.collapse(y, -2) @ kernel.reshape(-1, spec.width) + shift


class _DenseParams(nn.Module):
    """Returns the kernel and the bias of a square `nn.Dense`."""

    spec: BlockSpec

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", self.spec.kernel_init, (self.spec.width, self.spec.width))
        return kernel, self.param("bias", nn.initializers.zeros, (self.spec.width,))


class AttentionBlock(nn.Module):
    """Attends from `x` to `memory`, or to itself, then adds the residual and normalises.

    As in DETR, position embeddings are applied to the queries and keys but not to the values.
    """

    spec: BlockSpec
    add_positions: bool = True  # If false, they are concatenated instead, as in DAB-DETR.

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
        positions = jnp.asarray(position, x.dtype), jnp.asarray(memory_position, value.dtype)
        query, key = x, value
        if self.add_positions:
            query = x + positions[0]
            key = query if memory is None else memory + positions[1]
        update = Attention(self.spec, name="attention")(
            query,
            key,
            value,
            mask=None if key_mask is None else key_mask[..., None, None, :],
            positions=None if self.add_positions else positions,
            train=train,
        )
        update = nn.Dropout(self.spec.dropout, deterministic=not train)(update)
        return layers.layer_norm(self.spec.dtype, "norm")(x + update)

    def weights(self, x: jax.Array, position: jax.Array | float, key_mask: jax.Array) -> jax.Array:
        """Returns the self-attention weights [..., Q, Q], averaged over heads, after a call."""
        attention = Attention(self.spec, return_weights=True, parent=None)
        variables, query = {"params": self.variables["params"]["attention"]}, x + position
        weights: Any = attention.apply(
            variables, query, query, x, mask=key_mask[..., None, None, :]
        )
        return weights.mean(-3)


class FeedForwardBlock(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True  # DETR applies dropout to the hidden units; RoBERTa does not.

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False) -> jax.Array:
        spec = self.spec
        dropout = nn.Dropout(spec.dropout, deterministic=not train)
        hidden = spec.activation(spec.dense(spec.feedforward, "hidden")(x))
        update = spec.dense(spec.width, "output")(dropout(hidden) if self.drop_hidden else hidden)
        return layers.layer_norm(spec.dtype, "norm")(x + dropout(update))


class EncoderLayer(nn.Module):
    spec: BlockSpec
    drop_hidden: bool = True

    @nn.compact
    def __call__(
        self, x: jax.Array, position: jax.Array | float, key_mask: jax.Array, *, train: bool
    ) -> jax.Array:
        x = AttentionBlock(self.spec, name="self")(x, position, key_mask=key_mask, train=train)
        return FeedForwardBlock(self.spec, self.drop_hidden, name="feedforward")(x, train=train)
