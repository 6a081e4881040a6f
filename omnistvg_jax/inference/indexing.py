"""Keeps a folder's search index, on disk and in memory, up to date with its videos."""

import collections
import contextvars
import logging
import pathlib
import re
from collections.abc import Callable, Iterator

import numpy as np
import tqdm
from PIL import Image

from omnistvg_jax.core import migrations, progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.search_index import IndexEntry, SearchIndex
from omnistvg_jax.inference import feature_cache
from omnistvg_jax.media import ffmpeg, images, origins, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.pretrained.scorer import Scorer

_log = logging.getLogger(__name__)


class _ModelError(Exception):
    """The scorer's weights cannot be read, which must not be stored as the fault of a video."""


class Indexer:
    def __init__(
        self,
        folder: pathlib.Path,
        index_folder: pathlib.Path,
        fps: float,
        scorer: Scorer,
        *,
        in_memory: bool = True,
    ) -> None:
        """Without `in_memory`, entries lack their features, which `whole_entry` reads."""
        self._in_memory = in_memory
        self._folder, self._fps, self._scorer = folder.absolute(), fps, scorer
        self._index = SearchIndex(index_folder, folder, [scorer.identity(), float(fps)])
        # These three are keyed by a video's path within the folder.
        self._stats: dict[str, tuple[int, int, int]] = {}  # Its size and timestamps.
        self._keys: dict[str, str] = {}
        self._entries: dict[str, IndexEntry] = {}
        self.skipped: list[str] = []  # Why the last update left files out.
        self.unlisted: list[str] = []  # Those of the reasons that are about no known video.
        self.left_out: dict[str, str] = {}  # The videos that it left out, each with the reason.

    def update(self) -> dict[str, IndexEntry]:
        """Indexes new and changed videos, and returns the entries of all readable ones.

        A clip that was cut from another video of the folder is left out.
        """
        listing = images.walk_videos(self._folder)
        for reason in listing.skipped:
            _log.warning("Skipped: %s", reason)
        if listing.videos != self._stats:
            self._refresh(listing.videos, prune=not listing.may_be_incomplete)
        self.skipped = listing.skipped + [e.fault for e in self._entries.values() if e.fault]
        self.unlisted = listing.skipped
        self.left_out = {name: e.fault for name, e in self._entries.items() if e.fault}
        if not (readable := {name: e for name, e in self._entries.items() if not e.fault}):
            raise UserError(f"No video under {self._folder} could be read.")
        if not any(entry.origin for entry in readable.values()):
            return readable
        present = {origins.identity(name, self._stats[name][0]): name for name in readable}
        for name, entry in readable.items():
            if entry.origin in present:
                self.left_out[name] = f"It was made from {present[entry.origin]}."
        return {name: entry for name, entry in readable.items() if name not in self.left_out}

    def key_of(self, name: str) -> str:
        """Returns the digest of a video's content, as the last update found it."""
        return self._keys[name]

    def whole_entry(self, name: str) -> IndexEntry:
        """Returns the entry of a readable video, with its features."""
        entry = self._entries[name]
        if found := entry if entry.features.size else self._index.read(self._keys[name]):
            return found
        raise UserError(f"The index of {self._folder / name} is gone. Run the command again.")

    def _to_hold(self, entry: IndexEntry) -> IndexEntry:
        if self._in_memory or not self._index.is_writable:
            return entry
        return IndexEntry(fault=entry.fault, origin=entry.origin)

    def _refresh(self, stats: dict[str, tuple[int, int, int]], prune: bool) -> None:
        changed = {name: self._key(name) for name in stats if self._stats.get(name) != stats[name]}
        keys = {name: changed.get(name) or self._keys[name] for name in stats}
        with self._index.locked():
            if prune:
                self._index.keep_only(set(keys.values()))
            stored = {name: e for name, key in changed.items() if (e := self._read(name, key))}
            new = self._index_videos({name: keys[name] for name in changed if name not in stored})
        entries = self._entries | stored | new
        self._stats, self._keys, self._entries = stats, keys, {name: entries[name] for name in keys}
        for reason in filter(None, (entries[name].fault for name in changed)):
            _log.warning("Skipped: %s", reason)

    def _key(self, name: str) -> str:
        """Returns a key from the video's content, so that it survives moving and renaming."""
        files = [self._folder / name]
        if self._index.has(key := storage.fingerprint_files(files, named=False)):
            return key
        old_key = migrations.search_index_key(name, files)
        return old_key if self._index.has(old_key) else key

    def _read(self, name: str, key: str) -> IndexEntry | None:
        entry = self._index.read(key)
        # A stored error names its file, so it is out of date once the file has moved.
        is_stale = entry and entry.fault and str(self._folder / name) not in entry.fault
        return None if is_stale or not entry else self._to_hold(entry)

    def _index_videos(self, keys: dict[str, str]) -> dict[str, IndexEntry]:
        expected = {name: round(ffmpeg.duration(self._folder / name) * self._fps) for name in keys}
        entries, total = {}, sum(expected.values())
        with progress.bar(None, "Indexing", total=total, unit="frame", disable=not keys) as bar:
            for name, key in keys.items():
                count_before = bar.n
                try:
                    entry = self._embed(Video.open(self._folder / name), key, bar)
                except _ModelError as error:
                    raise UserError(str(error)) from error
                except UserError as error:
                    entry = IndexEntry(fault=str(error))
                self._index.write(key, entry)
                entries[name] = self._to_hold(entry)
                bar.total += bar.n - count_before - expected[name]
        return entries

    def _embed_frames(
        self, frames: Iterator[tuple[int, np.ndarray]], done: Callable[[int, np.ndarray], None]
    ) -> None:
        """Streams numbered frames through the scorer, and passes each embedding to `done`."""
        waiting, video_errors = collections.deque[int](), []

        def pictures() -> Iterator[Image.Image]:
            try:
                for frame_id, frame in frames:
                    waiting.append(frame_id)
                    yield Image.fromarray(frame)
            except UserError as error:
                video_errors.append(error)
                raise

        try:
            with feature_cache.paused():  # The index itself keeps these.
                for embedding in self._scorer.embed_all(pictures()):
                    done(waiting.popleft(), embedding.astype(np.float16))
        except UserError as error:
            if video_errors:
                raise
            raise _ModelError(error) from error

    def _embed(self, video: Video, key: str, bar: tqdm.tqdm) -> IndexEntry:
        """Embeds the sampled frames. A journal of them lets an interrupted video resume."""
        journal, frame_ids = self._index.journal_for(key), np.zeros(0, int)

        def choose(video: Video) -> np.ndarray:
            nonlocal frame_ids
            return (frame_ids := sampling.frames_at_rate(video, self._fps))

        def embed(frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            rows = {frame_id: str(journal.get(frame_id)) for frame_id in frame_ids.tolist()}

            def missing() -> Iterator[tuple[int, np.ndarray]]:
                for frame_id, frame in zip(rows, frames, strict=True):
                    if not re.fullmatch("([0-9a-f]{4})+", rows[frame_id]):
                        yield frame_id, frame
                    bar.update()

            def done(frame_id: int, embedding: np.ndarray) -> None:
                rows[frame_id] = embedding.tobytes().hex()
                journal.add(frame_id, rows[frame_id])

            self._embed_frames(missing(), done)
            return (np.frombuffer(bytes.fromhex(row), np.float16) for row in rows.values())

        # The empty context has no progress observer, so the app shows only the folder's progress.
        size = (self._scorer.side,) * 2
        sampled = contextvars.Context().run(sampling.sample, video, choose, embed, size)
        edges = np.hstack([0, (frame_ids[:-1] + frame_ids[1:] + 1) // 2, sampled.video.num_frames])
        features, origin = np.array(sampled.per_frame[:], np.float32), origins.read(video.path)
        return IndexEntry(features, edges, sampled.video.times[edges], origin=origin)
