"""Sinusoidal position embeddings."""

import jax
import jax.numpy as jnp


def sine_code(angle: jax.Array, width: int) -> jax.Array:
    """Maps [...] to [..., width]: interleaved sines and cosines of decreasing frequency."""
    phases = angle[..., None] / 10_000 ** (jnp.arange(0, width, 2) / width)
    return jnp.stack([jnp.sin(phases), jnp.cos(phases)], axis=-1).reshape(*angle.shape, width)


def coordinate_code(fractions: jax.Array, width: int) -> jax.Array:
    """Maps coordinates [..., C] in [0, 1] to [..., C * width]."""
    return sine_code(2 * jnp.pi * fractions, width).reshape(*fractions.shape[:-1], -1)


def grid_code(rows: int, columns: int, width: int) -> jax.Array:
    """Returns DETR's embedding of a feature map, [rows * columns, width], with y before x."""
    yx = (jnp.indices((rows, columns)).reshape(2, -1).T + 1) / jnp.array([rows, columns])
    return coordinate_code(yx, width // 2)


def progress_code(mask: jax.Array, width: int) -> jax.Array:
    """Embeds the end of each frame as a fraction of its video. Maps [B, T] to [B, T, width]."""
    fractions = (jnp.arange(mask.shape[1]) + 1) / jnp.maximum(mask.sum(1, keepdims=True), 1)
    return coordinate_code(fractions[..., None], width)


def time_code(frames: int, width: int) -> jax.Array:
    """Returns [frames, width]. Frames are embedded by their index, so padding changes nothing."""
    return sine_code(jnp.arange(frames, dtype=jnp.float32), width)
