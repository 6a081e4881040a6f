"""Keeps what training says, and the fault that ends it, in the workdir's `train.log`."""

import contextlib
import logging
import time
from collections.abc import Iterator

from omnistvg_jax.core import storage

_REMOTE_SECONDS = 60  # A bucket cannot be appended to, so the whole file is sent this often.


class Transcript(logging.Handler):
    """It writes nothing before `begin`, so that a refused command leaves no trace."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._path: storage.Path | None = None
        self._waiting, self._sent = b"", 0.0

    def begin(self, workdir: storage.Path) -> None:
        self._path = workdir / "train.log"
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting += f"{self.format(record)}\n".encode(errors="backslashreplace")
        is_remote = self._path and storage.is_remote(self._path)
        if not is_remote or time.monotonic() > self._sent + _REMOTE_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not (self._waiting and (path := self._path)):
            return
        with contextlib.suppress(OSError):  # A checkpoint will report a full disk.
            if storage.is_remote(path):
                path.write_bytes((path.read_bytes() if path.exists() else b"") + self._waiting)
            else:
                with path.open("ab") as file:
                    file.write(self._waiting)
            self._waiting, self._sent = b"", time.monotonic()


@contextlib.contextmanager
def listening() -> Iterator[Transcript]:
    log, transcript = logging.getLogger("omnistvg_jax"), Transcript()
    # Python shows warnings by itself only while there is no handler at all.
    shown = [] if log.hasHandlers() or not logging.lastResort else [logging.lastResort]
    for handler in (transcript, *shown):
        log.addHandler(handler)
    try:
        yield transcript
    except Exception as error:
        transcript.handle(logging.makeLogRecord({"msg": f"Stopped: {error}"}))
        raise
    finally:
        for handler in (transcript, *shown):
            log.removeHandler(handler)
        transcript.flush()
        transcript.close()
