"""Turns the mask decoder's small square of logits into a mask of the video's size."""

import numpy as np
from PIL import Image
from scipy import ndimage

from omnistvg_jax.formats.masks import CroppedMask

_MIN_PART = 0.05  # A separate part that is smaller than this fraction of the largest is dropped.


def without_specks(logits: np.ndarray) -> np.ndarray:
    """Removes tiny separate parts, since one stray pixel would stretch the object's box."""
    parts, _ = ndimage.label(logits > 0, np.ones((3, 3)))
    areas = np.bincount(parts.ravel())
    is_speck = areas < _MIN_PART * areas[1:].max(initial=0)
    return np.where(is_speck[parts], -np.abs(logits), logits)


def to_mask(logits: np.ndarray, size: tuple[int, int]) -> CroppedMask | None:
    """Interpolates the logits to `size` (W, H), but only around the object."""
    if not (found := ndimage.find_objects((logits > 0).view(np.uint8))):
        return None
    [(rows, columns)], scale = found, np.tile(size, 2) / len(logits)
    cells = np.array([columns.start - 1, rows.start - 1, columns.stop + 1, rows.stop + 1])
    xyxy = np.round(cells.clip(0, len(logits)) * scale).astype(int)
    if not (extent := xyxy[2:] - xyxy[:2]).all():
        return None
    box = tuple((xyxy / scale).clip(0, len(logits)).tolist())
    image = Image.fromarray(logits).resize(extent.tolist(), Image.Resampling.BILINEAR, box)
    return CroppedMask.of(np.asarray(image) > 0, *xyxy[:2].tolist())
