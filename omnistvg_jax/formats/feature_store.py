"""A folder of arrays that can be computed again: `KEY.npz` for each entry, within a total size."""

import logging
import pathlib
from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core import cache_folders, storage
from omnistvg_jax.formats import feature_files

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)
_HEADROOM = 0.1  # The fraction of the limit that an eviction frees, so that the next is far off.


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
        cache_folders.mark_used(path)
        return arrays

    def write(self, key: str, arrays: Sequence[np.ndarray]) -> None:
        named = {f"array_{n}": array for n, array in enumerate(arrays)}
        content = feature_files.pack(
            format_version=FORMAT_VERSION, key=key, count=len(arrays), **named
        )
        size = max(len(content), cache_folders.BLOCK_BYTES)
        try:
            make_private_folder(self._folder)
            if size > self._room:
                self._room = round(_HEADROOM * self._max_bytes)
                cache_folders.evict(self._folder, ".npz", self._max_bytes - self._room)
            if size <= self._room and cache_folders.disk_has_room(self._folder, size):
                self._room -= size
                storage.write_atomically(self._folder / f"{key}.npz", content)
        except OSError as error:
            _log.debug("Cannot write to %s: %s", self._folder, error)
