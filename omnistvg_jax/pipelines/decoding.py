"""Decodes a folder of videos on all cores, keeping each result so that a rerun continues."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import pathlib
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core import progress, storage
from omnistvg_jax.media import sampling, video

# A file's name, the segment of it if not the whole, and the frames that its record says it has.
Source = tuple[str, tuple[int, int] | None, int | None]
Pending = concurrent.futures.Future[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Decoder:
    folder: pathlib.Path
    rate: float
    max_frames: int
    canvas: tuple[int, int]

    def identity(self, key: Source) -> str:
        """Changes with the file's size and date, and with the way it is sampled."""
        path, stamp = self.folder / key[0], None
        if storage.exists(path):
            status = path.stat()
            stamp = status.st_size, status.st_mtime_ns
        return storage.digest([key[:2], stamp, self.rate, self.max_frames, self.canvas])

    def decode_all(
        self, keys: Collection[Source], scratch: pathlib.Path
    ) -> Iterator[tuple[Source, Pending]]:
        """Yields in the order of `keys`. An unreadable video's future raises a `UserError`."""
        workers = os.cpu_count() or 1
        queue: collections.deque[tuple[Source, Pending]] = collections.deque()
        with (
            concurrent.futures.ThreadPoolExecutor(workers) as pool,
            progress.bar(None, "Decoding", total=len(keys), unit="video") as bar,
        ):
            for key in keys:
                queue.append((key, pool.submit(self._decode, key, scratch)))
                queue[-1][1].add_done_callback(lambda _: bar.update())
                if len(queue) > 2 * workers:  # Bounds the memory that finished videos hold.
                    yield queue.popleft()
            yield from queue

    def _decode(self, key: Source, scratch: pathlib.Path) -> dict[str, Any]:
        path = self.folder / key[0]
        kept = scratch / f"{storage.digest([self.identity(key), key[2], video.stamp(path)])}.npz"
        with contextlib.suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return _load(kept)
        opened = video.Video.open(path, segment=key[1], count=key[2])
        sampled = sampling.as_jpegs(opened, rate=self.rate, most=self.max_frames, size=self.canvas)
        about: dict[str, Any] = {"frame_ids": sampled.frame_ids, "fps": sampled.video.fps}
        with storage.replacing(kept) as partial, partial.open("wb") as file:
            np.savez(file, frames=np.array(sampled.samples[:]), **about | vars(sampled.video.facts))
        return _load(kept)


def _load(path: pathlib.Path) -> dict[str, Any]:
    with np.load(path) as stored:
        return {name: array.tolist() for name, array in stored.items()}
