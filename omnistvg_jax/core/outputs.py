"""The one way to write a file that a user asked for, so that nothing of theirs is destroyed."""

import contextlib
import itertools
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError

_log = logging.getLogger(__name__)


def check(outputs: Iterable[pathlib.Path], inputs: Iterable[pathlib.Path]) -> None:
    """Refuses, before any work, outputs that are inputs. A folder stands for all that it holds."""
    targets: dict[pathlib.Path, pathlib.Path] = {}
    for path in outputs:
        if path.resolve() in targets or (path.exists() and not path.is_file()):
            raise UserError(f"{path} is another output, or not a file; choose another name.")
        check_writable(path.parent)
        targets[path.resolve()] = path
    for target, path in targets.items():
        if not targets.keys().isdisjoint(target.parents):
            raise UserError(f"{path} is inside another output; choose another name.")
    for source in filter(storage.exists, inputs):
        for target, path in targets.items():
            if any(
                place.exists() and place.samefile(source) for place in (target, *target.parents)
            ):
                raise UserError(f"{path} is an input; choose another name.")


def check_writable(folder: pathlib.Path) -> None:
    """Refuses a folder that can be neither written to nor made."""
    nearest = next(filter(storage.exists, (folder.resolve(), *folder.resolve().parents)))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is not a folder; choose another name.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} cannot be written to; choose another folder.")


@contextlib.contextmanager
def writing(path: storage.Path, *, remember: bool = True) -> Iterator[pathlib.Path]:
    """Gives a local file to write, which takes the place of `path` once it is whole.

    What was there is kept beside it, unless it is an unchanged earlier output. With
    `remember=False`, this one will not count as such.
    """
    remote = storage.is_remote(path)
    with contextlib.ExitStack() as stack:
        if remote:
            partial = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()), "output")
        else:
            path = pathlib.Path(path).resolve() if pathlib.Path(path).is_symlink() else path
            partial = stack.enter_context(storage.atomic_path(pathlib.Path(path)))
        yield partial
        written = _content(partial)
        if path.exists():
            if not path.is_file():
                raise UserError(f"{path} is not a file; choose another name.")
            if _content(path) not in (written, _last_written(path)):
                back_up(path)
        if remote:
            path.write_bytes(partial.read_bytes())
    if remember:
        with contextlib.suppress(OSError):  # The next write then keeps this file, which is safe.
            storage.write_atomically(_note(path), written)


def write(path: storage.Path, content: bytes, *, remember: bool = True) -> None:
    with writing(path, remember=remember) as partial:
        partial.write_bytes(content)


def remove_stale(path: pathlib.Path, inputs: Iterable[pathlib.Path]) -> None:
    """Removes an unchanged earlier output, which would pass for a part of the present one."""
    if _content(path) == _last_written(path) and not any(map(path.samefile, inputs)):
        path.unlink()


def back_up(path: storage.Path) -> None:
    """Moves a file or a folder to a name that no command reads, and says where."""
    names = (path.parent / f"{path.name}.{number}.bak" for number in itertools.count(1))
    storage.move(path, kept := next(name for name in names if not name.exists()))
    _log.warning("The earlier %s is kept as %s.", path, kept)


def _note(path: storage.Path) -> pathlib.Path:
    return storage.cache_dir("outputs") / storage.digest(str(storage.absolute(path)))


def _last_written(path: storage.Path) -> bytes:
    return note.read_bytes() if storage.exists(note := _note(path)) else b""


def _content(path: storage.Path) -> bytes:
    return bytes.fromhex(storage.sha256(path))
