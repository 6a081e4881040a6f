"""The files of an answer. Only these are served, and each is made when it is first asked for."""

import pathlib
import secrets
import tempfile
import threading
import urllib.parse
import weakref
from collections.abc import Callable
from typing import NamedTuple

ROUTE = "/files/{token}/{name}"
Maker = Callable[[pathlib.Path], object]


class Link(NamedTuple):
    name: str
    address: str  # Relative to the page.


class ResultFiles:
    """Its files go when it does."""

    def __init__(self, scratch: pathlib.Path) -> None:
        self.token, self._folder = secrets.token_urlsafe(), tempfile.TemporaryDirectory(dir=scratch)
        self._files: dict[str, tuple[pathlib.Path, Maker, threading.Lock]] = {}

    def add(self, stem: str, ending: str, make: Maker) -> Link:
        name = stem.encode(errors="replace")[:150].decode(errors="ignore") + ending
        path = pathlib.Path(self._folder.name, f"{len(self._files)}{ending}")
        self._files[name] = path, make, threading.Lock()
        return Link(name, ROUTE.format(token=self.token, name=urllib.parse.quote(name))[1:])

    def get(self, name: str) -> pathlib.Path | None:
        if name not in self._files:
            return None
        path, make, lock = self._files[name]
        with lock:
            if not path.exists():
                make(path)
        return path


class ResultStore:
    def __init__(self, scratch: pathlib.Path) -> None:
        self._scratch, self._open = scratch, weakref.WeakValueDictionary[str, ResultFiles]()

    def new(self) -> ResultFiles:
        shelf = ResultFiles(self._scratch)
        self._open[shelf.token] = shelf
        return shelf

    def find(self, token: str) -> ResultFiles | None:
        return self._open.get(token)
