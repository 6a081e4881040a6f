"""A folder of arrays that can be computed again: `KEY.npz` for each entry, within a total size."""

import contextlib
import logging
import os
import pathlib
import shutil
from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.formats import feature_files

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)
_HEADROOM = 0.1  # The fraction of the limit that an eviction frees, so that the next is far off.
_BLOCK_BYTES = 4096  # What a small file takes on most disks.
_SPARE_BYTES = 2**30  # Nothing is stored on a disk that has less free space than this.


def make_private_folder(folder: pathlib.Path) -> None:
    """Creates a folder that only its owner can read, or makes an existing one so."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


class FeatureStore:
    """Several processes may share it. No fault of the disk or of an entry stops their work."""

    def __init__(self, folder: pathlib.Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._room = 0  # The bytes that may be written before the folder is measured again.

    def read(self, key: str) -> list[np.ndarray] | None:
        """Returns None if the entry is missing, of another version, or fails its checksum."""
        path = self._folder / f"{key}.npz"
        try:
            with path.open("rb") as file, np.load(file) as stored:
                if stored["format_version"] != FORMAT_VERSION or stored["key"] != key:
                    return None
                arrays = [stored[f"array_{n}"] for n in range(stored["count"])]
        except MemoryError:
            raise
        except Exception:  # zipfile, zlib and NumPy's parser each raise their own types.
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # The entries that were used longest ago are evicted first.
        return arrays

    def write(self, key: str, arrays: Sequence[np.ndarray]) -> None:
        named = {f"array_{n}": array for n, array in enumerate(arrays)}
        content = feature_files.pack(
            format_version=FORMAT_VERSION, key=key, count=len(arrays), **named
        )
        size = max(len(content), _BLOCK_BYTES)
        try:
            make_private_folder(self._folder)
            if size > self._room:
                self._room = self._evict()
            if size <= self._room and shutil.disk_usage(self._folder).free > _SPARE_BYTES:
                self._room -= size
                storage.write_atomically(self._folder / f"{key}.npz", content)
        except OSError as error:
            _log.debug("Cannot write to %s: %s", self._folder, error)

    def _evict(self) -> int:
        """Deletes the oldest entries until the headroom is free, and returns its size."""
        entries = []
        for entry in os.scandir(self._folder):
            if entry.name.endswith((".npz", ".partial")):
                with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
                    status = entry.stat()
                    size = max(status.st_size, _BLOCK_BYTES)
                    entries.append((status.st_mtime_ns, size, entry.name))
        headroom, total = round(_HEADROOM * self._max_bytes), 0
        for _, size, name in sorted(entries, reverse=True):
            if (total := total + size) > self._max_bytes - headroom:
                (self._folder / name).unlink(missing_ok=True)
        return headroom
