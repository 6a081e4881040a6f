"""Gives each object of a video a number that it keeps from one sentence to the next.

The cache holds a few boxes of each numbered object, and a tube gets the number of those that it
overlaps. Its file for a video is `objects/VIDEO.json`, where VIDEO is a digest of the video.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import filelock
import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.core import storage
from omnistvg_jax.formats.feature_store import make_private_folder
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.inference import feature_cache
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import boxes

FORMAT_VERSION = 1
_MIN_IOU = 0.5  # The mean over the frames in which both are seen.
_BOXES_PER_SECOND = 2
_LOCK_SECONDS = 10
Known = list[np.ndarray]  # For each number from 1, [N, 5] frames with their x1, y1, x2 and y2.


def assign(video: Video, prediction: Grounding) -> Grounding:
    """Returns the prediction with a `number` on each tube."""
    if not any(one.tubes for one in prediction.occurrences):
        return prediction
    step = max(round(video.fps / _BOXES_PER_SECOND), 1)
    with _known_objects(video.fingerprint) as known:
        return prediction.with_occurrences(
            dataclasses.replace(one, tubes=_numbered(one.tubes, known, step))
            for one in prediction.occurrences
        )


def _numbered(tubes: Sequence[Tube], known: Known, step: int) -> tuple[Tube, ...]:
    """Matches tubes one to one with the known objects, and adds what they show to `known`."""
    overlaps = np.reshape([_overlap(t, o) for t in tubes for o in known], (len(tubes), len(known)))
    pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    matches = {row: int(index) for row, index in pairs if overlaps[row, index]}
    numbered = []
    for row, tube in enumerate(tubes):
        if (index := matches.get(row, len(known))) == len(known):
            known.append(np.zeros((0, 5)))
        shown = tube.start + np.flatnonzero(tube.present)
        frames = np.setdiff1d([*shown[:1], *shown[shown % step == 0]], known[index][:, 0])
        added = np.column_stack([frames, tube.boxes_at(frames.astype(int)).round(1)])
        known[index] = np.vstack([known[index], added])
        numbered.append(dataclasses.replace(tube, number=index + 1))
    return tuple(numbered)


def _overlap(tube: Tube, rows: np.ndarray) -> float:
    """Returns the mean IoU with a known object, or 0 if that is too low for them to be one."""
    own = tube.boxes_at(rows[:, 0].astype(int))
    ious = boxes.iou(own, rows[:, 1:])[own.any(1)]
    return float(ious.mean()) if len(ious) and ious.mean() >= _MIN_IOU else 0.0


@functools.lru_cache(64)
def _in_memory(fingerprint: str) -> Known:
    return []


@contextlib.contextmanager
def _known_objects(fingerprint: str) -> Iterator[Known]:
    """Yields a video's objects and then stores them, in memory if the cache cannot be used."""
    path = storage.cache_dir("objects") / f"{fingerprint}.json"
    lock = filelock.FileLock(path.with_name(".lock"), _LOCK_SECONDS)
    if not feature_cache.is_paused.get():
        with contextlib.suppress(OSError):
            make_private_folder(path.parent)
            lock.acquire()
    if not lock.is_locked:
        yield _in_memory(fingerprint)
        return
    try:
        known: Known = []
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = storage.read_object(path, FORMAT_VERSION)["objects"]
            known = [np.asarray_chkfinite(rows, float).reshape(-1, 5) for rows in stored]
        yield known
        content = {"format_version": FORMAT_VERSION, "objects": [rows.tolist() for rows in known]}
        with contextlib.suppress(OSError):
            storage.write_json(path, content, indent=None)
    finally:
        lock.release()
