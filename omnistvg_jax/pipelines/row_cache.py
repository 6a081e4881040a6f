"""Keeps a split's small rows in memory, since parsing one takes longer than making its example."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_MAX_BYTES = 2**30
_MAX_ROW_BYTES = 2**20  # A larger row holds frames, whose decoding takes longer than its reading.


class CachedRows:
    """Keeps the first rows that fit. Every epoch reads all rows, so replacing any gains nothing."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._rows, self._free, self._lock = rows, _MAX_BYTES, threading.Lock()
        self._kept: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (row := self._kept.get(index)) is None:
            row = self._rows[index]
            size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(row))
            with self._lock:
                if size > min(self._free, _MAX_ROW_BYTES):
                    return row
                self._kept[index], self._free = row, self._free - size
        # A model may change its sample's arrays in place, which must not reach the next epoch.
        return jax.tree.map(_private, row)


def _private(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) and leaf.flags.writeable else leaf
