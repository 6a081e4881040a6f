"""Temporal localisation losses. Each returns [B], summed over decoder layers."""

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.networks.attention import MASKED_LOGIT


def inside_span(span: jax.Array, frame_mask: jax.Array) -> jax.Array:
    """Returns [B, T], True from `span[:, 0]` to `span[:, 1]`, both included."""
    frames = jnp.arange(frame_mask.shape[1])
    return (frames >= span[:, :1]) & (frames <= span[:, 1:]) & frame_mask


def boundary_loss(
    logits: jax.Array, span: jax.Array, frame_mask: jax.Array, *, sigma: float, reverse: bool
) -> jax.Array:
    """KL divergence of the start and end distributions from Gaussians on the true frames.

    Args:
        logits: [B, K, T, 2].
        span: [B, 2] first and last frame.
        frame_mask: [B, T].
        sigma: the Gaussians' deviation, in sampled frames.
        reverse: False for the paper's KL(target, prediction). True for the KL(prediction, target)
            of the authors' code, which is also divided by the number of frames.
    """
    mask = frame_mask[:, None, :, None]
    offsets = jnp.arange(frame_mask.shape[1])[:, None] - span[:, None, None, :]
    # The floor keeps the reverse divergence bounded far from the true frame.
    gaussian = jnp.log(jnp.exp(-0.5 * jnp.square(offsets / sigma)) + 1e-6)
    log_p, log_q = (
        jax.nn.log_softmax(jnp.where(mask, x, MASKED_LOGIT), axis=2)
        for x in ((logits, gaussian) if reverse else (gaussian, logits))
    )
    divergence = jnp.where(mask, jnp.exp(log_p) * (log_p - log_q), 0).sum((1, 2, 3))
    return divergence / jnp.maximum(frame_mask.sum(1), 1) if reverse else divergence


def inside_loss(
    logits: jax.Array, span: jax.Array, frame_mask: jax.Array, *, outside_weight: float
) -> jax.Array:
    """Mean binary cross-entropy of logits [B, K, T] against "this frame is in the span"."""
    inside = inside_span(span, frame_mask)[:, None]
    mask = frame_mask[:, None]
    error = optax.sigmoid_binary_cross_entropy(jnp.where(mask, logits, 0), inside)
    total = (error * jnp.where(inside, 1, outside_weight * mask)).sum((1, 2))
    return total / jnp.maximum(frame_mask.sum(1), 1)
