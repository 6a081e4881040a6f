"""Encodes and decodes the JPEG frames that prepared data holds."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from omnistvg_jax.core import optional


def encode(frame: np.ndarray) -> bytes:
    stored = io.BytesIO()
    Image.fromarray(frame).save(stored, "JPEG", quality=92)
    return stored.getvalue()


def decode(jpegs: Sequence[bytes], length: int) -> np.ndarray:
    """Returns [length, H, W, 3] uint8, black after the last frame."""
    simplejpeg = optional.require("simplejpeg", "Reading frames")
    height, width, *_ = simplejpeg.decode_jpeg_header(jpegs[0])
    frames = np.zeros((length, height, width, 3), np.uint8)
    for index, jpeg in enumerate(jpegs):
        simplejpeg.decode_jpeg(jpeg, buffer=frames[index])  # In place, which Pillow cannot do.
    return frames
