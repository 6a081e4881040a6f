"""An object's masks, which are cropped and kept on disk so that memory stays flat."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from omnistvg_jax.core.disk_list import DiskBackedList

EMPTY = -1  # The row of a frame in which the object is hidden or gone.


class CroppedMask(NamedTuple):
    xyxy: tuple[int, int, int, int]  # The smallest box of pixels that holds the mask.
    bits: bytes

    @classmethod
    def of(cls, pixels: np.ndarray, left: int = 0, top: int = 0) -> "CroppedMask | None":
        """Crops booleans whose corner is at that place in the frame, unless all are False."""
        if not pixels.any():
            return None
        (x1, x2), (y1, y2) = (np.flatnonzero(pixels.any(a))[[0, -1]].tolist() for a in (0, 1))
        bits = zlib.compress(np.packbits(pixels[y1 : y2 + 1, x1 : x2 + 1]).tobytes(), 1)
        return cls((left + x1, top + y1, left + x2 + 1, top + y2 + 1), bits)

    def in_frame(self, shape: tuple[int, int]) -> np.ndarray:
        (x1, y1, x2, y2), frame = self.xyxy, np.zeros(shape, bool)
        packed = np.frombuffer(zlib.decompress(self.bits), np.uint8)
        pixels = np.unpackbits(packed, count=(y2 - y1) * (x2 - x1))
        frame[y1:y2, x1:x2] = pixels.reshape(y2 - y1, -1)
        return frame


@dataclasses.dataclass(frozen=True, eq=False)
class Masks(Sequence[np.ndarray]):
    """Boolean arrays [height, width], each of which is read only when it is asked for."""

    store: DiskBackedList[CroppedMask] = dataclasses.field(repr=False)
    rows: np.ndarray = dataclasses.field(repr=False)  # [frames] each one's row in the store
    shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return dataclasses.replace(self, rows=self.rows[index])
        if (row := self.rows[index]) == EMPTY:
            return np.zeros(self.shape, bool)
        return self.store[row : row + 1][0].in_frame(self.shape)
