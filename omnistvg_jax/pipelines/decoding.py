"""Decodes a folder of videos on all cores, keeping each result so that a rerun continues."""

import collections
import concurrent.futures
import dataclasses
import functools
import io
import os
import pathlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from omnistvg_jax import progress, storage
from omnistvg_jax.media import jpeg, video
from omnistvg_jax.preprocessing import sampling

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
        """Changes when the file, or the way it is sampled, changes."""
        path, stamp = self.folder / key[0], None
        if path.exists():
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
        path, kept = self.folder / key[0], scratch / f"{self.identity(key)}_{key[2]}.npz"
        if not kept.exists():
            choose = functools.partial(sampling.choose_frames, rate=self.rate, most=self.max_frames)
            sampled = video.read_frames(path, choose, self.canvas, *key[1:])
            frames = np.array([jpeg.encode(frame) for frame in sampled.frames])
            content = io.BytesIO()
            np.savez(content, **{**vars(sampled), "frames": frames})
            storage.write_atomically(kept, content.getvalue())
        with np.load(kept) as stored:
            return {name: array.tolist() for name, array in stored.items()}
