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
import tqdm

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.media import jpeg, video
from omnistvg_jax.preprocessing import sampling

Pending = concurrent.futures.Future[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Decoder:
    folder: pathlib.Path
    rate: float
    max_frames: int
    canvas: tuple[int, int]

    def identity(self, key: str) -> str:
        """Changes when the file, or the way it is sampled, changes."""
        path, stamp = self.folder / key, None
        if path.is_file():
            status = path.stat()
            stamp = status.st_size, status.st_mtime_ns
        return storage.digest([key, stamp, self.rate, self.max_frames, self.canvas])

    def decode_all(
        self, keys: Collection[str], scratch: pathlib.Path
    ) -> Iterator[tuple[str, Pending]]:
        """Yields in the order of `keys`. An unreadable video's future raises a `UserError`."""
        workers = os.cpu_count() or 1
        queue: collections.deque[tuple[str, Pending]] = collections.deque()
        with (
            concurrent.futures.ThreadPoolExecutor(workers) as pool,
            tqdm.tqdm(desc="Decoding", total=len(keys), unit="video") as progress,
        ):
            for key in keys:
                queue.append((key, pool.submit(self._decode, key, scratch)))
                queue[-1][1].add_done_callback(lambda _: progress.update())
                if len(queue) > 2 * workers:  # Bounds the memory that finished videos hold.
                    yield queue.popleft()
            yield from queue

    def _decode(self, key: str, scratch: pathlib.Path) -> dict[str, Any]:
        path, kept = self.folder / key, scratch / f"{self.identity(key)}.npz"
        if not path.is_file():
            raise UserError(f"{path} is missing.")
        if not kept.exists():
            choose = functools.partial(sampling.choose_frames, rate=self.rate, most=self.max_frames)
            sampled = video.read_frames(path, choose, self.canvas)
            frames = np.array([jpeg.encode(frame) for frame in sampled.frames])
            content = io.BytesIO()
            np.savez(content, **{**vars(sampled), "frames": frames})
            storage.write_atomically(kept, content.getvalue())
        with np.load(kept) as stored:
            return {name: array.tolist() for name, array in stored.items()}
