"""Copies the package's log messages, and the error that ends training, to `train.log`."""

import contextlib
import logging
import time
from collections.abc import Iterator

from omnistvg_jax.core import storage

_UPLOAD_SECONDS = 60  # A bucket cannot be appended to, so the whole file is uploaded this often.


class LogFileHandler(logging.Handler):
    """Buffers messages until `start_writing`, so that a refused command leaves no file behind."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._path: storage.Path | None = None
        self._buffer, self._next_write = b"", 0.0

    def start_writing(self, workdir: storage.Path) -> None:
        self._path = workdir / "train.log"
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._buffer += f"{self.format(record)}\n".encode(errors="backslashreplace")
        if time.monotonic() >= self._next_write:
            self.flush()

    def flush(self) -> None:
        if not (self._buffer and (path := self._path)):
            return
        with contextlib.suppress(OSError):  # Saving a checkpoint will report a full disk.
            if storage.is_remote(path):
                path.write_bytes((path.read_bytes() if path.exists() else b"") + self._buffer)
                self._next_write = time.monotonic() + _UPLOAD_SECONDS
            else:
                with path.open("ab") as file:
                    file.write(self._buffer)
            self._buffer = b""


@contextlib.contextmanager
def capture() -> Iterator[LogFileHandler]:
    logger, handler = logging.getLogger("omnistvg_jax"), LogFileHandler()
    # Python prints warnings by default only while there is no handler, so we keep that going.
    default = [logging.lastResort] if logging.lastResort and not logger.hasHandlers() else []
    logger.handlers = [*(previous := logger.handlers), handler, *default]
    try:
        yield handler
    except Exception as error:
        handler.handle(logging.makeLogRecord({"msg": f"Stopped: {error}"}))
        raise
    finally:
        logger.handlers = previous
        handler.flush()
