"""A folder of converted weights, which are mapped into memory rather than read.

`KEY.weights` holds one line of JSON and then the arrays, each at a multiple of 64 bytes. XLA on a
CPU computes with arrays of that alignment in place, which a safetensors file does not promise. So
only the pages that a program touches are read, such as a few rows of a table of words, and
processes share them.
"""

import contextlib
import json
import logging
import os
import pathlib
from collections.abc import Callable

import filelock
import ml_dtypes  # noqa: F401  Lets NumPy find bfloat16 by its name.
import numpy as np

from omnistvg_jax.core import cache_folders, storage

FORMAT_VERSION = 1
SIZE_VARIABLE = "OMNISTVG_WEIGHT_CACHE_GB"
_DEFAULT_GB = 8.0
_SUFFIX = ".weights"
_ALIGNMENT = 64
_log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]


def cached(identity: object, convert: Callable[[], Arrays]) -> Arrays:
    """Returns `convert()`, from disk if an earlier call had the same `identity`.

    Several processes may share the folder. No fault of the disk or of a file stops their work.
    """
    if not (max_bytes := cache_folders.size_limit(SIZE_VARIABLE, _DEFAULT_GB)):
        return convert()
    folder = storage.cache_dir("converted")
    path = folder / (storage.digest([FORMAT_VERSION, identity]) + _SUFFIX)
    if mapped := _map(path):
        return mapped
    arrays = convert()
    size = sum(_aligned(array.nbytes) for array in arrays.values())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A process that finds another one writing does not wait, as it has the arrays already.
        with filelock.FileLock(folder / ".lock", blocking=False):
            if size <= max_bytes:
                cache_folders.evict(folder, _SUFFIX, max_bytes - size)
                if cache_folders.disk_has_room(folder, size):
                    _write(path, arrays)
    except (OSError, NotImplementedError) as error:  # The second is for a disk without locks.
        _log.debug("Cannot write to %s: %s", folder, error)
    return _map(path) or arrays


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _write(path: pathlib.Path, arrays: Arrays) -> None:
    index = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    header = {"format_version": FORMAT_VERSION, "key": path.stem, "arrays": index}
    with storage.atomic_path(path) as partial, partial.open("wb") as file:
        file.write(storage.to_json(header, indent=None))
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(array.reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())  # After a power cut, the name must not lead to unwritten blocks.


def _map(path: pathlib.Path) -> Arrays | None:
    """Returns None if the file is missing, incomplete, misplaced or of another version."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError), path.open("rb") as file:
        header, end, arrays = json.loads(file.readline()), file.tell(), {}
        if (header["format_version"], header["key"]) == (FORMAT_VERSION, path.stem):
            content = np.memmap(file, mode="r")
            for name, (dtype, shape) in header["arrays"].items():
                arrays[name] = np.ndarray(shape, dtype, content, _aligned(end))
                end = _aligned(end) + arrays[name].nbytes
            cache_folders.mark_used(path)
            return arrays
    return None
