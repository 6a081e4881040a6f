"""Writes the files that users ask for, and backs up any file of theirs that is in the way."""

import contextlib
import itertools
import logging
import os
import pathlib
from collections.abc import Iterable, Iterator

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError

_log = logging.getLogger(__name__)


def check(outputs: Iterable[pathlib.Path], inputs: Iterable[pathlib.Path]) -> None:
    """Refuses outputs that are unwritable, or that overlap each other or an input."""
    targets: dict[pathlib.Path, pathlib.Path] = {}
    for path in outputs:
        if path.resolve() in targets or (path.exists() and not path.is_file()):
            raise UserError(f"{path} is another output, or not a file; choose another name.")
        _check_writable(path.parent)
        targets[path.resolve()] = path
    for target, path in targets.items():
        if not targets.keys().isdisjoint(target.parents):
            raise UserError(f"{path} is inside another output; choose another name.")
    for source in filter(storage.exists, inputs):
        for target, path in targets.items():
            if any(p.exists() and p.samefile(source) for p in (target, *target.parents)):
                raise UserError(f"{path} is an input; choose another name.")


def _check_writable(folder: pathlib.Path) -> None:
    """Refuses a folder that can be neither written to nor created."""
    nearest = next(filter(storage.exists, (folder.resolve(), *folder.resolve().parents)))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is not a folder; choose another name.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} cannot be written to; choose another folder.")


@contextlib.contextmanager
def writing(path: storage.Path, *, remember: bool = True) -> Iterator[pathlib.Path]:
    """Yields a temporary local path, which replaces `path` at the end of the block.

    An existing file is backed up, unless we wrote it and nobody has edited it since. With
    `remember=False` the new file is not recorded as ours, so a later write would back it up.
    """
    if pathlib.Path(path).is_symlink():
        path = path.resolve()
    with storage.atomic_path(path) as partial:
        yield partial
        written = _checksum(partial)
        if path.exists():
            if not path.is_file():
                raise UserError(f"{path} is not a file; choose another name.")
            if _checksum(path) not in (written, _last_written(path)):
                back_up(path)
    if remember:
        with contextlib.suppress(OSError):  # Without the record, the next write backs it up.
            storage.write_atomically(_checksum_file(path), written)


def write(path: storage.Path, content: bytes, *, remember: bool = True) -> None:
    with writing(path, remember=remember) as partial:
        partial.write_bytes(content)


def remove_stale(path: pathlib.Path, inputs: Iterable[pathlib.Path]) -> None:
    """Deletes an unedited output of an earlier command, which could be mistaken for a new one."""
    if _checksum(path) == _last_written(path) and not any(map(path.samefile, inputs)):
        path.unlink()


def back_up(path: storage.Path) -> None:
    """Renames a file or a folder to `NAME.N.bak`, with a warning."""
    names = (path.parent / f"{path.name}.{number}.bak" for number in itertools.count(1))
    storage.move(path, backup := next(name for name in names if not name.exists()))
    _log.warning("The earlier %s is kept as %s.", path, backup)


def _checksum_file(path: storage.Path) -> pathlib.Path:
    return storage.cache_dir("outputs") / storage.digest(str(storage.absolute(path)))


def _last_written(path: storage.Path) -> bytes:
    return file.read_bytes() if storage.exists(file := _checksum_file(path)) else b""


def _checksum(path: storage.Path) -> bytes:
    return bytes.fromhex(storage.sha256(path))
