"""Keeps a folder's index, on disk and in memory, in step with its videos."""

import contextvars
import logging
import pathlib
import re
from collections.abc import Iterator

import numpy as np
import tqdm
from PIL import Image

from omnistvg_jax.core import progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.search_index import IndexEntry, SearchIndex
from omnistvg_jax.media import ffmpeg, images, origins, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.pretrained.scorer import Scorer

_log = logging.getLogger(__name__)


class Indexer:
    def __init__(
        self, folder: pathlib.Path, place: pathlib.Path, fps: float, scorer: Scorer
    ) -> None:
        self._folder, self._fps, self._scorer = folder.absolute(), fps, scorer
        self.index = SearchIndex(place, folder, [scorer.identity(), float(fps)])
        self._states: dict[str, tuple[int, int, int]] = {}
        self._keys: dict[str, str] = {}
        self._entries: dict[str, IndexEntry] = {}
        self.skipped: list[str] = []  # Why the last update left files out.

    def key(self, name: str) -> str:
        """It stays when the video is moved or renamed. An entry may also be filed by its path."""
        if self.index.has(
            by_path := storage.digest([name, storage.fingerprint_files([self._folder / name])])
        ):
            return by_path
        return storage.fingerprint_files([self._folder / name], named=False)

    def update(self) -> dict[str, IndexEntry]:
        """Returns the good videos' entries, by their paths within the folder.

        A clip of one of them is left out, since it holds nothing new.
        """
        listing = images.walk_videos(self._folder)
        for said in listing.skipped:
            _log.warning("Skipped: %s", said)
        if (states := listing.videos) != self._states:
            same = {name for name, state in states.items() if self._states.get(name) == state}
            keys = {name: self._keys[name] if name in same else self.key(name) for name in states}
            kept = {name: self._entries[name] for name in same}
            with self.index.locked():
                if not listing.may_be_incomplete:
                    self.index.keep_only(set(keys.values()))
                found = {name: kept.get(name) or self._read(name, keys[name]) for name in keys}
                made = self._make({name: keys[name] for name in keys if not found[name]})
            self._entries = {name: found[name] or made[name] for name in keys}
            self._states, self._keys = states, keys
            for name in sorted(keys.keys() - same - made.keys()):
                _name_fault(self._entries[name])
        self.skipped = listing.skipped + [own.fault for own in self._entries.values() if own.fault]
        if not (good := {name: own for name, own in self._entries.items() if not own.fault}):
            raise UserError(f"No video under {self._folder} could be read.")
        if not any(own.origin for own in good.values()):
            return good
        present = {origins.identity(name, states[name][0]) for name in good}
        return {name: own for name, own in good.items() if own.origin not in present}

    def _read(self, name: str, key: str) -> IndexEntry | None:
        """A fault names its file, so it does not go with a file that has moved."""
        entry = self.index.read(key)
        return (
            None if entry and entry.fault and str(self._folder / name) not in entry.fault else entry
        )

    def _make(self, keys: dict[str, str]) -> dict[str, IndexEntry]:
        stated = {name: round(ffmpeg.duration(self._folder / name) * self._fps) for name in keys}
        made, shown = {}, {"total": sum(stated.values()), "unit": "frame", "disable": not keys}
        with progress.bar(None, "Indexing", **shown) as bar:
            for name, key in keys.items():
                before = bar.n
                try:
                    made[name] = self._embed(Video.open(self._folder / name), key, bar)
                except UserError as error:
                    made[name] = IndexEntry(fault=str(error))
                self.index.write(key, made[name])
                bar.total += bar.n - before - stated[name]
                _name_fault(made[name])
        return made

    def _embed(self, video: Video, key: str, bar: tqdm.tqdm) -> IndexEntry:
        journal, frame_ids = self.index.journal_for(key), np.zeros(0)

        def choose(video: Video) -> np.ndarray:
            nonlocal frame_ids
            return (frame_ids := sampling.frames_at_rate(video, self._fps))

        def embed(frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            for frame_id, frame in zip(frame_ids.tolist(), frames, strict=True):
                if not re.fullmatch("([0-9a-f]{4})+", str(row := journal.get(frame_id))):
                    features = self._scorer.embed(Image.fromarray(frame)).astype(np.float16)
                    journal.add(frame_id, row := features.tobytes().hex())
                bar.update()
                yield np.frombuffer(bytes.fromhex(row), np.float16)

        # Its progress is the bar's, not this video's.
        seen = contextvars.Context().run(
            sampling.sample, video, choose, embed, (self._scorer.side,) * 2
        )
        edges = np.hstack([0, (frame_ids[:-1] + frame_ids[1:] + 1) // 2, seen.video.num_frames])
        features, origin = np.array(seen.samples[:], np.float32), origins.read(video.path)
        return IndexEntry(features, edges, seen.video.times[edges], origin=origin)


def _name_fault(entry: IndexEntry) -> None:
    if entry.fault:
        _log.warning("Skipped: %s", entry.fault)
