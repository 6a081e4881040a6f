"""The frames' stored form."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image


def encode(frame: np.ndarray) -> bytes:
    stored = io.BytesIO()
    Image.fromarray(frame).save(stored, "JPEG", quality=92)
    return stored.getvalue()


def decode(jpegs: Sequence[bytes], length: int) -> np.ndarray:
    """Returns [length, H, W, 3] uint8, black after the last frame."""
    width, height = Image.open(io.BytesIO(jpegs[0])).size
    frames = np.zeros((length, height, width, 3), np.uint8)
    for index, jpeg in enumerate(jpegs):
        frames[index] = np.asarray(Image.open(io.BytesIO(jpeg)))
    return frames
