"""What `search` keeps of a folder: `index.json`, and `SETTING/VIDEO.npz` for each video.

A setting is a model and a frame rate. Both names are digests.
"""

import contextlib
import logging
import os
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import filelock
import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)
_OWN_FILE = re.compile(r"[0-9a-f]{16}/[0-9a-f]{16}\.(npz|journal)")


class IndexEntry(NamedTuple):
    """A video's N samples, or why it has none."""

    features: np.ndarray = np.zeros((0, 0))  # [N, D], stored as float16.
    frames: np.ndarray = np.zeros(0)  # [N + 1] where each one's stretch begins, and then the end.
    seconds: np.ndarray = np.zeros(0)  # The same in time.
    fault: str = ""
    origin: str = ""  # Stands for the video that this one was cut or drawn from.


def locate(folder: pathlib.Path, asked: pathlib.Path | None) -> pathlib.Path:
    """Returns where the folder's index is to be, unless something else is there."""
    folder = folder.resolve()
    place = (asked or storage.cache_dir("search") / storage.digest(str(folder))).resolve()
    if asked and place.is_relative_to(folder):
        raise UserError(f"The index must be outside the videos' folder, which {asked} is not.")
    if (header := place / "index.json").exists():
        try:
            about = storage.read_object(header)
        except UserError:
            about = {}
        if "format_version" in about:
            storage.check_version(about["format_version"], FORMAT_VERSION, header)
        elif any(
            not re.fullmatch(r"index\.json|[0-9a-f]{16}", p.name) for p in place.glob("[!.]*")
        ):
            raise UserError(
                f"{place} is no index, and is not an empty folder; choose another name."
            )
        owner = pathlib.Path(str(about.get("folder", folder)))
        if owner != folder and owner.is_dir():  # Otherwise the videos have moved.
            raise UserError(f"{place} is the index of {owner}; give each folder its own.")
    elif place.exists() and (not place.is_dir() or any(place.glob("[!.]*"))):
        raise UserError(f"{place} is no index, and is not an empty folder; choose another name.")
    return place


class SearchIndex:
    def __init__(self, place: pathlib.Path, folder: pathlib.Path, setting: object) -> None:
        self._place, self._shelf = place, place / storage.digest(setting)
        self._header = {"format_version": FORMAT_VERSION, "folder": str(folder.resolve())}
        # One that is read-only is searched, and what it lacks is indexed in memory.
        self._is_writable = not place.exists() or os.access(place, os.W_OK)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other searches of the folder from doing the same work."""
        if not self._is_writable:
            yield
            return
        self._place.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._place / ".lock")
        try:
            holding = lock.acquire(timeout=1)
        except filelock.Timeout:
            _log.warning("Waiting for another search, which is indexing into %s.", self._place)
            holding = lock.acquire()
        with holding:
            storage.write_json(self._place / "index.json", self._header)
            yield

    def read(self, key: str) -> IndexEntry | None:
        """A damaged file counts as none, since it can be made again."""
        try:
            with (self._shelf / f"{key}.npz").open("rb") as file, np.load(file) as held:
                if str(held["fault"]) and "origin" not in held:  # It may have been the machine's.
                    return None
                features = held["features"].astype(np.float32)
                about = str(held["fault"]), str(held.get("origin", ""))
                return IndexEntry(features, held["frames"], held["seconds"], *about)
        except MemoryError:
            raise
        except Exception:  # zipfile, zlib and NumPy's parser each raise their own kinds.
            return None

    def has(self, key: str) -> bool:
        return (self._shelf / f"{key}.npz").exists()

    def journal_for(self, key: str) -> Journal:
        path = self._shelf / f"{key}.journal"
        return Journal(path) if self._is_writable else Journal.cached(str(path))

    def write(self, key: str, entry: IndexEntry) -> None:
        stored = entry._replace(features=entry.features.astype(np.float16))
        if self._is_writable:
            with storage.atomic_path(self._shelf / f"{key}.npz") as path, path.open("wb") as file:
                np.savez(file, **stored._asdict())
        self.journal_for(key).finish()

    def keep_only(self, keys: Collection[str]) -> None:
        """Forgets every other video, in every setting."""
        for path in self._place.glob("*/*") if self._is_writable else ():
            if path.stem not in keys and _OWN_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
                path.unlink()
