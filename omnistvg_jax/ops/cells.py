"""The positions in the frame of a feature map's cells.

A ResNet pads symmetrically before each stride, so the receptive field of cell (i, j) is centred on
the top left corner of its patch of the image, not on the middle of the patch.
"""

import jax
import jax.numpy as jnp


def centres(rows: int, columns: int) -> jax.Array:
    """Returns [rows * columns, 2] as fractions x, y, all inside the frame."""
    y, x = jnp.maximum(jnp.indices((rows, columns)).reshape(2, -1), 0.25)
    return jnp.stack([x / columns, y / rows], axis=-1)


def nearest(points_xy: jax.Array, rows: int, columns: int) -> jax.Array:
    """Maps fractions [..., 2] to the index in `centres` of each point's cell."""
    size = jnp.array([columns, rows])
    cell = (points_xy * size).round().astype(jnp.int32).clip(0, size - 1)
    return cell[..., 1] * columns + cell[..., 0]


def gaussian_logits(
    points_xy: jax.Array, deviations_xy: jax.Array | float, rows: int, columns: int
) -> jax.Array:
    """Evaluates the exponent of a Gaussian around each point [..., 2] at every cell."""
    deviations = jnp.broadcast_to(deviations_xy, points_xy.shape)[..., None, :]
    offsets = (centres(rows, columns) - points_xy[..., None, :]) / deviations
    return -0.5 * jnp.square(offsets).sum(-1)
