"""The index of a folder of videos: `index.json`, and `SETTING/VIDEO.npz` for each video.

SETTING is a digest of the model and the frame rate, and VIDEO is a digest of the video.
"""

import contextlib
import logging
import os
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import filelock
import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import feature_files

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)
_DIGEST = re.compile("[0-9a-f]{16}$")
_OWN_FILE = re.compile(r"[0-9a-f]{16}/[0-9a-f]{16}\.(npz|journal)")


class IndexEntry(NamedTuple):
    """The embeddings of N sampled frames of a video, or the error that kept it from being read."""

    features: np.ndarray = np.zeros((0, 0))  # [N, D], stored as float16.
    frames: np.ndarray = np.zeros(0)  # [N + 1] the edges of the clips that they stand for.
    seconds: np.ndarray = np.zeros(0)  # [N + 1] the same edges in seconds.
    fault: str = ""
    origin: str = ""  # Identifies the video that this one was made from; see `media/origins.py`.


def locate(folder: pathlib.Path, asked: pathlib.Path | None) -> pathlib.Path:
    """Returns the path of the folder's index, unless that path holds something else."""
    folder = folder.resolve()
    root = (asked or storage.cache_dir("search") / storage.digest(str(folder))).resolve()
    if asked and root.is_relative_to(folder):
        raise UserError(f"The index must be outside the videos' folder, which {asked} is not.")
    header: dict[str, Any] = {}
    with contextlib.suppress(UserError, FileNotFoundError, NotADirectoryError):
        header = storage.read_object(root / "index.json")
    names = {path.name for path in root.glob("[!.]*")}
    if "format_version" in header:
        storage.check_version(header["format_version"], FORMAT_VERSION, root / "index.json")
    # Without a valid header, it must be empty, or hold a corrupt header and only our folders.
    elif root.is_file() or (names and {n for n in names if not _DIGEST.match(n)} != {"index.json"}):
        raise UserError(f"{root} is no index, and is not an empty folder; choose another name.")
    owner = pathlib.Path(str(header.get("folder", folder)))
    if owner != folder and owner.is_dir():  # Otherwise the videos have moved.
        raise UserError(f"{root} is the index of {owner}; give each folder its own.")
    return root


class SearchIndex:
    def __init__(self, root: pathlib.Path, folder: pathlib.Path, setting: object) -> None:
        self._root, self._entries = root, root / storage.digest(setting)
        self._header = {"format_version": FORMAT_VERSION, "folder": str(folder.resolve())}
        # A read-only index is still searched. The videos that it lacks are indexed in memory.
        self.is_writable = not root.exists() or os.access(root, os.W_OK)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other searches of the folder from doing the same work."""
        if not self.is_writable:
            yield
            return
        self._root.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._root / ".lock")
        try:
            acquired = lock.acquire(timeout=1)
        except filelock.Timeout:
            _log.warning("Waiting for another search, which is indexing into %s.", self._root)
            acquired = lock.acquire()
        with acquired:
            storage.write_json(self._root / "index.json", self._header)
            yield

    def read(self, key: str) -> IndexEntry | None:
        """Returns None if the entry is missing or corrupt, so that the video is indexed again."""
        try:
            with (self._entries / f"{key}.npz").open("rb") as file, np.load(file) as stored:
                fault, origin = str(stored["fault"]), str(stored.get("origin", ""))
                if fault and "origin" not in stored:  # Release 858d059 stored transient errors.
                    return None
                features = stored["features"].astype(np.float32)
                return IndexEntry(features, stored["frames"], stored["seconds"], fault, origin)
        except MemoryError:
            raise
        except Exception:  # zipfile, zlib and NumPy's parser each raise their own types.
            return None

    def has(self, key: str) -> bool:
        return (self._entries / f"{key}.npz").exists()

    def journal_for(self, key: str) -> Journal:
        path = self._entries / f"{key}.journal"
        return Journal(path) if self.is_writable else Journal.cached(str(path))

    def write(self, key: str, entry: IndexEntry) -> None:
        stored = entry._replace(features=entry.features.astype(np.float16))
        if self.is_writable:
            feature_files.write(self._entries / f"{key}.npz", **stored._asdict())
        self.journal_for(key).finish()

    def keep_only(self, keys: Collection[str]) -> None:
        """Deletes the entries of all other videos, for every model and frame rate."""
        for path in self._root.glob("*/*") if self.is_writable else ():
            if path.stem not in keys and _OWN_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
                path.unlink()
