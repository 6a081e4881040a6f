"""What a long job has finished, written as it comes, so that the same command can go on."""

import contextlib
import json
import logging
import pathlib
import threading
import zlib
from typing import Any

import omnistvg_jax
from omnistvg_jax.core import storage

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


class Journal:
    """Maps a piece of work to its result. Both are JSON, and the work names all that shapes it."""

    def __init__(self, path: pathlib.Path, *, needed: bool = True) -> None:
        """A journal that is not `needed` lets the job go on where it cannot be written."""
        self._path, self._needed, self._lock = path, needed, threading.Lock()
        self._offsets: dict[bytes, int] = {}
        if storage.exists(path):
            with path.open("rb") as file:
                while line := file.readline():
                    if line.endswith(b"]\n"):  # A full disk or SIGKILL may leave half a line.
                        self._offsets[line.partition(b" ")[0]] = file.tell() - len(line)

    @classmethod
    def beside(cls, output: pathlib.Path) -> "Journal":
        return cls(output.with_name(f".{storage.digest(output.name)}.journal"))

    @classmethod
    def cached(cls, job: object) -> "Journal":
        """For a job that has no folder of its own to write to."""
        return cls(storage.cache_dir("journals") / storage.digest(job), needed=False)

    def get(self, work: object) -> Any:
        """Returns None for work that is not finished."""
        if (offset := self._offsets.get(_key(work))) is not None:
            with contextlib.suppress(OSError, ValueError, TypeError), self._path.open("rb") as file:
                file.seek(offset)
                key, _, result = file.readline().partition(b" ")
                value, *checksum = json.loads(result)
                return value if key == _key(work) and checksum in ([], [_checksum(value)]) else None
        return None

    def add(self, work: object, result: object) -> None:
        line = b"%s %s\n" % (_key(work), json.dumps([result, _checksum(result)]).encode())
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self._path.open("ab") as file:
                file.write(b"\n" + line)  # It never continues a half line.
                self._offsets[_key(work)] = file.tell() - len(line)
        except OSError as error:
            if self._needed:
                raise OSError(error.errno, error.strerror, str(self._path)) from error
            _log.debug("Cannot write %s: %s", self._path, error)

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def _checksum(result: object) -> int:
    return zlib.crc32(json.dumps(result).encode())


def _key(work: object) -> bytes:
    return storage.digest([FORMAT_VERSION, omnistvg_jax.__version__, work]).encode()
