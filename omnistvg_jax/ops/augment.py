"""Random crops and horizontal flips.

A crop and a flip are described together by a `view`: the rectangle x1, y1, x2, y2, in fractions of
the frame, that is resized to the network's input. x1 > x2 means that it is also flipped. The data
loader samples the view and transforms the boxes, and the device transforms the pixels.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.ops import boxes


def crop_in_time(length: int, span: Sequence[int], rng: np.random.Generator) -> slice:
    """Returns a random range of frames that contains the whole span."""
    return slice(int(rng.integers(span[0] + 1)), int(rng.integers(span[1], length)) + 1)


def sample_view(
    boxes_cxcywh: np.ndarray, rng: np.random.Generator, *, min_crop: float, flip: float
) -> np.ndarray:
    """Returns a view that contains all the boxes [N, 4], with sides of at least `min_crop`."""
    xyxy = boxes.to_xyxy(boxes_cxcywh).clip(0, 1)
    low, high = xyxy[:, :2].min(0, initial=1), xyxy[:, 2:].max(0, initial=0)
    size = np.maximum(rng.uniform(min_crop, 1, 2), high - low)
    earliest, latest = np.maximum(high - size, 0), np.minimum(low, 1 - size)
    corner = earliest + rng.random(2) * (latest - earliest)
    view = np.concatenate([corner, corner + size]).astype(np.float32)
    return view[[2, 1, 0, 3]] if rng.random() < flip else view


def boxes_in_view(boxes_cxcywh: np.ndarray, view: np.ndarray) -> np.ndarray:
    size = view[2:] - view[:2]
    centres, sizes = (boxes_cxcywh[..., :2] - view[:2]) / size, boxes_cxcywh[..., 2:] / abs(size)
    return np.concatenate([centres, sizes], axis=-1)


def frames_in_view(frames: jax.Array, view: jax.Array) -> jax.Array:
    """Resamples one video [T, H, W, 3] bilinearly. This only upsamples, so it cannot alias."""
    for axis, (start, end) in ((1, view[1::2]), (2, view[::2])):
        size = frames.shape[axis]
        source = (start * size + (jnp.arange(size) + 0.5) * (end - start) - 0.5).clip(0, size - 1)
        below = source.astype(jnp.int32)
        fraction = (source - below).reshape(-1, *[1] * (3 - axis))
        near, far = (jnp.take(frames, index, axis, mode="clip") for index in (below, below + 1))
        frames = near * (1 - fraction) + far * fraction
    return frames
