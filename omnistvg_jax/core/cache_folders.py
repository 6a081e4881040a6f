"""Keeps a folder of files that can be made again within a total size."""

import contextlib
import math
import os
import pathlib
import shutil

from omnistvg_jax.core.errors import UserError

BLOCK_BYTES = 4096  # What a small file takes on most disks.
_SPARE_BYTES = 2**30  # Nothing is stored on a disk that has less free space than this.


def size_limit(variable: str, default_gb: float) -> int:
    """Returns the bytes that an environment variable allows a cache, in which 0 turns it off."""
    text = os.environ.get(variable) or default_gb
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(text) * 1e9) < math.inf:
            return round(size)
    raise UserError(f"{variable} must be a number of gigabytes, or 0 for none, not {text!r}.")


def disk_has_room(folder: pathlib.Path, size: int) -> bool:
    return shutil.disk_usage(folder).free > size + _SPARE_BYTES


def mark_used(path: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def evict(folder: pathlib.Path, suffix: str, kept_bytes: int) -> None:
    """Deletes the entries that were used longest ago, and what killed writers left half done."""
    entries, total = [], 0
    for entry in os.scandir(folder):
        if entry.name.endswith((suffix, ".partial")):
            with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
                status = entry.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, BLOCK_BYTES), entry.name))
    for _, size, name in sorted(entries, reverse=True):
        if (total := total + size) > kept_bytes:
            (folder / name).unlink(missing_ok=True)
