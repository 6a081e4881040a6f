"""Normalisation, pooling and similarity of feature vectors, computed in float32."""

import jax
import jax.numpy as jnp


def l2_normalize(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def masked_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Averages [B, S, D] over the positions where `mask` [B, S] is true."""
    total = jnp.where(mask[..., None], x, 0).sum(1, dtype=jnp.float32)
    return total / jnp.maximum(mask.sum(1, keepdims=True), 1)


def clip_word_similarity(clips: jax.Array, words: jax.Array, word_mask: jax.Array) -> jax.Array:
    """Returns [B, T]: the mean cosine similarity between each clip and the words."""
    return jnp.einsum(
        "btd,bd->bt", l2_normalize(clips), masked_mean(l2_normalize(words), word_mask)
    )
