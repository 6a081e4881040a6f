"""An append-only file of a long job's results, from which the job resumes if interrupted."""

import contextlib
import json
import logging
import pathlib
import threading
from typing import Any

import omnistvg_jax
from omnistvg_jax.core import storage

FORMAT_VERSION = 2
_log = logging.getLogger(__name__)


class Journal:
    """A persistent map of JSON values. A `work` key must name everything its result depends on."""

    def __init__(self, path: pathlib.Path, *, needed: bool = True) -> None:
        """With `needed=False`, a failure to write the journal does not stop the job."""
        self._path, self._needed, self._lock = path, needed, threading.Lock()
        self._offsets: dict[bytes, int] = {}
        if storage.exists(path):
            with path.open("rb") as file:
                while line := file.readline():
                    if line.endswith(b"]\n"):  # A full disk or SIGKILL may leave half a line.
                        self._offsets[line.partition(b" ")[0]] = file.tell() - len(line)

    @classmethod
    def beside(cls, output: pathlib.Path) -> "Journal":
        """Returns a hidden journal in the folder of the job's output."""
        return cls(output.with_name(f".{storage.digest(output.name)}.journal"))

    @classmethod
    def cached(cls, job: object) -> "Journal":
        """Returns a journal in the cache, for a job that has no output folder."""
        return cls(storage.cache_dir("journals") / storage.digest(job), needed=False)

    def get(self, work: object) -> Any:
        """Returns the stored result, or None if it is missing or corrupt."""
        if (offset := self._offsets.get(_key(work))) is not None:
            with contextlib.suppress(OSError, ValueError, TypeError), self._path.open("rb") as file:
                file.seek(offset)
                key, _, result = file.readline().partition(b" ")
                value, checksum = json.loads(result)
                return value if key == _key(work) and checksum == storage.digest(value) else None
        return None

    def add(self, work: object, result: object) -> None:
        line = b"%s %s\n" % (_key(work), json.dumps([result, storage.digest(result)]).encode())
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self._path.open("ab") as file:
                file.write(b"\n" + line)  # The last line may be incomplete.
                self._offsets[_key(work)] = file.tell() - len(line)
        except OSError as error:
            if self._needed:
                raise OSError(error.errno, error.strerror, str(self._path)) from error
            _log.debug("Cannot write %s: %s", self._path, error)

    def finish(self) -> None:
        """Deletes the journal."""
        with contextlib.suppress(OSError):
            self._path.unlink()


def _key(work: object) -> bytes:
    return storage.digest([FORMAT_VERSION, omnistvg_jax.__version__, work]).encode()
