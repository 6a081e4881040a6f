"""The files that the app offers for download. Each is written when it is first requested."""

import pathlib
import secrets
import tempfile
import threading
import urllib.parse
import weakref
from collections.abc import Callable
from typing import NamedTuple

Writer = Callable[[pathlib.Path], object]


class DownloadLink(NamedTuple):
    name: str
    url: str  # Relative to the page.


class ResultFiles:
    """The files of one result. They are deleted when this object is garbage-collected."""

    def __init__(self, scratch: pathlib.Path) -> None:
        self.token = secrets.token_urlsafe()
        self._folder = tempfile.TemporaryDirectory(dir=scratch)
        self._files: dict[str, tuple[pathlib.Path, Writer, threading.Lock]] = {}

    @property
    def folder(self) -> pathlib.Path:
        return pathlib.Path(self._folder.name)

    def add(self, stem: str, suffix: str, write: Writer) -> DownloadLink:
        name = stem.encode(errors="replace")[:150].decode(errors="ignore") + suffix
        path = self.folder / f"{len(self._files)}{suffix}"
        self._files[name] = path, write, threading.Lock()
        return DownloadLink(name, f"files/{self.token}/{urllib.parse.quote(name)}")

    def get(self, name: str) -> pathlib.Path | None:
        if name not in self._files:
            return None
        path, write, lock = self._files[name]
        with lock:
            if not path.exists():
                write(path)
        return path


class ResultStore(weakref.WeakValueDictionary[str, ResultFiles]):
    """Maps a token to a result's files, for as long as a session shows that result."""

    def create(self, scratch: pathlib.Path) -> ResultFiles:
        files = ResultFiles(scratch)
        self[files.token] = files
        return files
