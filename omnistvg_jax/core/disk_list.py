"""A list of arrays in a temporary file, so that memory does not grow with a video's length."""

import array
import contextlib
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

T = TypeVar("T")


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # After a failed write, closing raises the same error again.
        file.close()


class DiskBackedList(Generic[T]):
    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file, self._offsets = tempfile.TemporaryFile(), array.array("q")  # noqa: SIM115
        self._seeking = threading.Lock()  # The app writes several files from one result at once.
        weakref.finalize(self, _close, self._file)
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, part: slice) -> list[T]:
        return list(self.read(part))

    def append(self, item: T) -> None:
        with self._seeking:
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(item, self._file)

    def read(self, part: slice = slice(None)) -> Iterator[T]:
        for offset in self._offsets[part]:
            with self._seeking:
                self._file.seek(offset)
                item = pickle.load(self._file)
            yield item
