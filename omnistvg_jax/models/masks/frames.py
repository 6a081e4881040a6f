"""Reads a video's frames in either direction, and encodes each of them once."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.media.video import Video
from omnistvg_jax.networks.sam.hiera import Features
from omnistvg_jax.pretrained.segmenter import Segmenter

_REWIND_FRAMES = 24  # How many frames are decoded together when going backwards.
_MAX_SKIPPED = 24  # Beyond this many frames ahead, it is faster to seek.
_MAX_STORED_BYTES = 2 * 2**30  # Frames beyond this are encoded again, so the disk does not fill.


class EncodedFrame(NamedTuple):
    features: Features
    thumbnail: np.ndarray  # RGB at the resolution of the masks' logits.


class FrameEncoder(contextlib.AbstractContextManager):
    def __init__(self, video: Video, segmenter: Segmenter) -> None:
        self._video, self._segmenter = video, segmenter
        self._decoder, self._next = video.frames(()), video.num_frames
        self._decoded: dict[int, np.ndarray] = {}
        self._store: DiskBackedList[EncodedFrame] = DiskBackedList()
        self._rows: dict[int, int] = {}

    def __exit__(self, *_: object) -> None:
        self._decoder.close()

    def get(self, frame: int, *, keep: bool, backwards: bool = False) -> EncodedFrame:
        """`keep` stores the result for a later call. `backwards` says which frames come next."""
        if (row := self._rows.get(frame)) is not None:
            features, thumbnail = self._store[row : row + 1][0]
            return EncodedFrame(jax.device_put(features), thumbnail)
        if frame not in self._decoded:
            frames = range(max(frame - backwards * _REWIND_FRAMES, 0), frame + 1)
            self._decoded = dict(zip(frames, self._decode(frames), strict=True))
        square = self._decoded[frame]
        encoded = EncodedFrame(self._segmenter.encode(square), square[2::4, 2::4])
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(encoded))
        if keep and (len(self._rows) + 1) * size <= _MAX_STORED_BYTES:
            self._rows[frame] = len(self._store)
            self._store.append(jax.device_get(encoded))
        return encoded

    def _decode(self, frames: range) -> Iterator[np.ndarray]:
        if not self._next <= frames.start <= self._next + _MAX_SKIPPED:
            self._decoder.close()
            self._decoder = self._video.frames(range(frames.start, self._video.num_frames))
            self._next = frames.start
        while self._next < frames.stop:
            rgb, self._next = next(self._decoder), self._next + 1
            if self._next > frames.start:
                yield self._segmenter.resize(rgb)
