"""Lets only one trainer use a workdir. Buckets have no locks, so it rewrites a heartbeat file."""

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
_HEARTBEAT_SECONDS = 2.0  # A bucket accepts one write a second to an object.
_TIMEOUT_SECONDS = 40.0  # An owner whose file stays unchanged this long is presumed dead.
# On the same host, a process that we cannot see may still be alive in another container.
_LOCAL_TIMEOUT_SECONDS = 3 * _HEARTBEAT_SECONDS
_RACE_SECONDS = 0.2  # Of two that take over together, the later overwrites within this time.


class LockedError(UserError):
    """Another process holds the lock."""


@contextlib.contextmanager
def hold(workdir: storage.Path, name: str = ".trainer.json") -> Iterator[Callable[[], None]]:
    """Yields a function that raises if another trainer has taken over, as after a long pause."""
    lock, stop = _Lock(workdir, name), threading.Event()
    folders = () if storage.is_remote(workdir) else (workdir, *workdir.parents)
    created = [folder for folder in folders if not folder.exists()]
    lock.acquire()

    def heartbeat() -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # The trainer reports any error that lasts.
                lock.check()
                lock.write()

    (thread := threading.Thread(target=heartbeat, daemon=True)).start()
    try:
        yield lock.check
    finally:
        stop.set()
        thread.join()
        with contextlib.suppress(UserError, OSError):
            lock.check()
            lock.path.unlink()
            for folder in created:
                folder.rmdir()  # This succeeds only if the run was refused before it wrote a file.


class _Lock:
    def __init__(self, workdir: storage.Path, name: str) -> None:
        self._workdir, self.path, self._lost_to = workdir, workdir / name, None
        self._identity = {
            "format_version": FORMAT_VERSION,
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "workdir": str(storage.absolute(workdir)),  # A copy of the folder has the file too.
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }

    def acquire(self) -> None:
        """Waits until any earlier owner has timed out, and raises if it shows signs of life."""
        owner, timeout = self._read(), _TIMEOUT_SECONDS
        if owner and owner["host"] == self._identity["host"]:
            if owner["workdir"] == self._identity["workdir"] and _is_running(owner):
                raise self._error(owner)
            timeout = _LOCAL_TIMEOUT_SECONDS - max(time.time() - owner["time"], 0)
        deadline, current = time.monotonic() + timeout, owner
        while time.monotonic() < deadline and (current := self._read()) is not None:
            if current and current != owner:
                raise self._error(current)
            time.sleep(_HEARTBEAT_SECONDS / 4)
        if (is_remote := storage.is_remote(self._workdir)) or current is not None:
            self.write()
            time.sleep(_HEARTBEAT_SECONDS if is_remote else _RACE_SECONDS)
            self.check()
            return
        self._workdir.mkdir(parents=True, exist_ok=True)
        try:
            self.path.touch(exist_ok=False)  # Of processes that start together, one succeeds.
        except FileExistsError:
            self.acquire()
        else:
            self.write()

    def check(self) -> None:
        if (owner := self._read()) and owner["token"] != self._identity["token"]:
            self._lost_to = owner
        if self._lost_to:
            raise self._error(self._lost_to)

    def write(self) -> None:
        self.path.write_text(json.dumps(self._identity | {"time": time.time()}))

    def _read(self) -> Any:
        """Returns the file's content, None if there is no file, or {} if it is half written."""
        try:
            owner = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return {}
        return owner if isinstance(owner, dict) and owner.keys() > self._identity.keys() else {}

    def _error(self, owner: dict[str, Any]) -> LockedError:
        return LockedError(
            f"Process {owner['pid']} on {owner['host']} is training in {self._workdir}. Stop it, "
            "or choose another --workdir."
        )


def _is_running(owner: dict[str, Any]) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(owner["pid"])
        is_same = abs(process.create_time() - owner["started"]) < 1  # Process ids are reused.
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False
