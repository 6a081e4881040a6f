"""Decodes a folder of videos on all cores, keeping each result so that a rerun continues."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import pathlib
import threading
import zipfile
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import progress, storage
from omnistvg_jax.media import sampling, video

# A file's name, the segment of it if not the whole, and the frames that its record says it has.
VideoKey = tuple[str, tuple[int, int] | None, int | None]
Pending = concurrent.futures.Future[Any]


def in_order(
    work: Callable[[VideoKey], Any], keys: Collection[VideoKey], workers: int, label: str
) -> Generator[tuple[VideoKey, Pending], None, None]:
    """Works on several videos at once. An unreadable one's future raises a `UserError`.

    Closing it stops the work at its next step.
    """
    queue: collections.deque[tuple[VideoKey, Pending]] = collections.deque()
    closed = threading.Event()

    def check(*_: object) -> None:
        if closed.is_set():
            raise concurrent.futures.CancelledError

    pool = concurrent.futures.ThreadPoolExecutor(workers, "", progress.observer.set, (check,))
    with progress.bar(None, label, total=len(keys), unit="video") as bar:
        try:
            for key in keys:
                queue.append((key, pool.submit(work, key)))
                queue[-1][1].add_done_callback(lambda done: bar.update(not closed.is_set()))
                if len(queue) > 2 * workers:  # Bounds the memory that finished videos hold.
                    yield queue.popleft()
            yield from queue
            pool.shutdown()
        finally:
            closed.set()
            pool.shutdown(cancel_futures=True)


def identity(folder: pathlib.Path, key: VideoKey, sampling: Sequence[object]) -> str:
    """Changes with the file's size and date, and with the way it is sampled."""
    path, stamp = folder / key[0], None
    if storage.exists(path):
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
    return storage.digest([key[:2], stamp, *sampling])


@dataclasses.dataclass(frozen=True)
class CachingDecoder:
    folder: pathlib.Path
    rate: float
    max_frames: int
    canvas: tuple[int, int]

    def decode_all(
        self, keys: Collection[VideoKey], scratch: pathlib.Path
    ) -> Generator[tuple[VideoKey, Pending], None, None]:
        work = functools.partial(self._decode, scratch=scratch)
        return in_order(work, keys, os.cpu_count() or 1, "Decoding")

    def kept(self, key: VideoKey, scratch: pathlib.Path) -> pathlib.Path:
        """Returns the file that holds a video once it is decoded."""
        name = identity(self.folder, key, (self.rate, self.max_frames, self.canvas))
        return (
            scratch
            / f"{storage.digest([name, key[2], video.video_fingerprint(self.folder / key[0])])}.npz"
        )

    def _decode(self, key: VideoKey, scratch: pathlib.Path) -> dict[str, Any]:
        path, kept = self.folder / key[0], self.kept(key, scratch)
        with contextlib.suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return _load(kept)
        opened = video.Video.open(path, segment=key[1], count=key[2])
        sampled = sampling.sample_jpegs(
            opened, rate=self.rate, most=self.max_frames, size=self.canvas
        )
        about: dict[str, Any] = {"frame_ids": sampled.frame_ids, "fps": sampled.video.fps}
        with storage.atomic_path(kept) as partial, partial.open("wb") as file:
            np.savez(
                file, frames=np.array(sampled.samples[:]), **about | vars(sampled.video.metadata)
            )
        return _load(kept)


def _load(path: pathlib.Path) -> dict[str, Any]:
    with np.load(path) as stored:
        return {name: array.tolist() for name, array in stored.items()}
