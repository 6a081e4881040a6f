"""RGTR's cross-modal alignment encoder (section 3.2), in the form that TR-DETR gave it."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks import positions
from omnistvg_jax.networks.attention import (
    MASKED_LOGIT,
    AttentionBlock,
    BlockSpec,
    EncoderLayer,
    FeedForwardBlock,
)
from omnistvg_jax.networks.layers import LayerNorm


def _softmax(logits: jax.Array, mask: jax.Array, axis: int = -1) -> jax.Array:
    masked = jnp.where(mask, logits.astype(jnp.float32), MASKED_LOGIT)
    return nn.softmax(masked, axis).astype(logits.dtype)


class Projection(nn.Module):
    spec: BlockSpec
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        for index in range(2):
            x = LayerNorm(self.spec.dtype, name=f"norm_{index}")(nn.relu(x) if index else x)
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
            x = self.spec.dense(self.spec.width, f"layer_{index}")(x)
        return x


class Saliency(nn.Module):
    """The sum of a square layer's outputs. Summing its weights first gives the same, cheaply."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (width, width))
        return x.astype(jnp.float32) @ kernel.sum(1) / width**0.5


class VisualRefinement(nn.Module):
    """Mixes into each clip the words that resemble it, and the clips that those resemble."""

    spec: BlockSpec

    @nn.compact
    def __call__(
        self,
        clips: jax.Array,
        clip_mask: jax.Array,
        words: jax.Array,
        word_mask: jax.Array,
        *,
        train: bool,
    ) -> jax.Array:
        spec = self.spec
        probes = self.param("probes", nn.initializers.normal(spec.width**-0.5), (4, spec.width))
        of_clip, of_word, of_both, pooling = probes.astype(spec.dtype)
        dropout = nn.Dropout(spec.dropout, deterministic=not train)
        v, w = dropout(clips), dropout(words)
        scores = (v @ of_clip)[:, :, None] + (w @ of_word)[:, None] + (v * of_both) @ w.mT
        by_word = _softmax(scores, word_mask[:, None])
        by_clip = _softmax(scores, clip_mask[:, :, None], axis=1)
        read, related = by_word @ words, by_word @ (by_clip.mT @ clips)
        x = jnp.concatenate([clips, read, clips * read, clips * related], axis=-1)
        x = spec.dense(spec.width, "mix")(x)
        sentence = _softmax(words @ pooling, word_mask)[:, None] @ words
        return nn.relu(
            spec.dense(spec.width, "clips")(x) + spec.dense(spec.width, "text")(sentence)
        )


class AlignmentEncoder(nn.Module):
    spec: BlockSpec
    cross_layers: int
    layers: int
    remat: bool

    @nn.compact
    def __call__(
        self,
        clips: jax.Array,
        clip_mask: jax.Array,
        words: jax.Array,
        word_mask: jax.Array,
        saliency: Saliency,
        *,
        train: bool,
    ) -> jax.Array:
        """Maps projected clips [B, T, D] and words [B, L, D] to [B, T, D]."""
        spec, times = self.spec, positions.progress_code(clip_mask, self.spec.width)
        x = VisualRefinement(spec, name="refine")(clips, clip_mask, words, word_mask, train=train)
        for index in range(self.cross_layers):
            x = AttentionBlock(spec, name=f"cross_{index}")(
                x, times, memory=words, key_mask=word_mask, train=train
            )
            x = FeedForwardBlock(spec, name=f"feedforward_{index}")(x, train=train)
        layers = [EncoderLayer(spec, name=f"layer_{index}") for index in range(self.layers)]

        def apply(layer: EncoderLayer, x: jax.Array) -> jax.Array:
            return layer(x, times, clip_mask, train=train)

        def encode(x: jax.Array) -> jax.Array:
            for layer in layers:
                x = (nn.remat(apply) if self.remat else apply)(layer, x)
            return x

        first = encode(x)
        return encode(first + _softmax(saliency(first), clip_mask)[..., None].astype(x.dtype) * x)
