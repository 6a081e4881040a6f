"""Lets one trainer own a workdir. It rewrites a note there, since buckets have no locks."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError

FORMAT_VERSION = 1
_NAME = ".trainer.json"
_BEAT = 2.0  # Seconds. A bucket takes one write a second to an object.
_PATIENCE = 40.0  # For which a note must stand still before its writer is taken for dead.
_SHORT_PATIENCE = 3 * _BEAT  # Where its process is gone, or is in a container with our host's name.
_SETTLING = 0.2  # In which the later of two that start together overwrites the other's note.


@contextlib.contextmanager
def hold(workdir: storage.Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if another trainer has taken over, as after a long pause."""
    lease, stop = _Lease(workdir), threading.Event()
    folders = () if storage.is_remote(workdir) else (workdir, *workdir.parents)
    made = [folder for folder in folders if not folder.exists()]
    lease.take()

    def beat() -> None:
        while not stop.wait(_BEAT):
            with contextlib.suppress(Exception):  # The trainer meets a lasting fault itself.
                lease.renew()

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield lease.check
    finally:
        stop.set()
        thread.join()
        with contextlib.suppress(UserError, OSError):
            lease.check()
            (workdir / _NAME).unlink()
            for folder in made:
                folder.rmdir()  # Only if the run was refused before it wrote anything.


class _Lease:
    def __init__(self, workdir: storage.Path) -> None:
        self._workdir, self._path, self._lost_to = workdir, workdir / _NAME, None
        self._own = {
            "format_version": FORMAT_VERSION,
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "workdir": str(storage.absolute(workdir)),  # A copy of the folder has the note too.
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }

    def take(self) -> None:
        if (first := self._read()) is not None:
            patience = _PATIENCE
            if first.get("host") == self._own["host"]:
                if first["workdir"] == self._own["workdir"] and _is_running(first):
                    raise self._refusal(first)
                patience = min(_SHORT_PATIENCE - (time.time() - first["time"]), _SHORT_PATIENCE)
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline and (note := self._read()) is not None:
                if note and note != first:
                    raise self._refusal(note)
                time.sleep(_BEAT / 4)
        if not storage.is_remote(self._workdir):
            self._workdir.mkdir(parents=True, exist_ok=True)
        self._write()
        time.sleep(_BEAT if storage.is_remote(self._workdir) else _SETTLING)
        self.check()

    def renew(self) -> None:
        self.check()
        self._write()

    def check(self) -> None:
        if (note := self._read()) and note["token"] != self._own["token"]:
            self._lost_to = note
        if self._lost_to:
            raise self._refusal(self._lost_to)

    def _write(self) -> None:
        self._path.write_text(json.dumps(self._own | {"time": time.time()}))

    def _read(self) -> Any:
        """Returns None if there is no note, and an empty one while it is being written."""
        try:
            note = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return {}
        return note if isinstance(note, dict) and note.keys() > self._own.keys() else {}

    def _refusal(self, note: dict[str, Any]) -> UserError:
        return UserError(
            f"Process {note['pid']} on {note['host']} is training in {self._workdir}. Stop it, or "
            "choose another --workdir."
        )


def _is_running(note: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(note["pid"])
        same = abs(process.create_time() - note["started"]) < 1
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
