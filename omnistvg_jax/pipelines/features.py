"""Extracts CLIP features from a folder of videos, for `omnistvg features`."""

import collections
import logging
import pathlib

import numpy as np

from omnistvg_jax.core import outputs, progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import feature_files
from omnistvg_jax.media import images, video
from omnistvg_jax.pretrained import clips, hub

_log = logging.getLogger(__name__)


def extract(videos: pathlib.Path, output: pathlib.Path, model: str, clip_seconds: float) -> int:
    """Writes a `.npz` for each video that has no up-to-date one. Returns the number of videos."""
    paths = images.find_videos(videos)
    [(stem, count)] = collections.Counter(path.stem for path in paths).most_common(1)
    if count > 1:
        raise UserError(f"{count} videos would share the file {stem}.npz; rename them.")
    info = {"extractor": hub.canonical_name(model), "clip_seconds": clip_seconds}
    stored_info = feature_files.read_extractor_info(output)
    if stored_info != info and any(output.glob("[!.]*.npz")):
        raise UserError(
            f"{output} holds features made in another way ({stored_info or 'unknown'}). Choose "
            "another folder."
        )
    encode, failures = clips.ClipEncoder(model), 0
    feature_files.write_extractor_info(output, info)
    for path in progress.bar(paths, "Extracting", unit="video"):
        target = output / f"{path.stem}.npz"
        try:
            if not _is_up_to_date(target, path, clip_seconds):
                opened = video.Video.open(path)
                features = np.stack(encode(opened, clip_seconds).per_frame[:])
                outputs.write(
                    target, feature_files.pack(features=features, source=opened.fingerprint)
                )
        except UserError as error:
            _log.warning("%s", error)
            failures += 1
            if storage.exists(target):  # It belongs to an earlier video of this name.
                outputs.back_up(target)
    if failures:
        raise UserError(f"{failures} of {len(paths)} videos could not be read; the rest are done.")
    return len(paths)


def _is_up_to_date(target: pathlib.Path, path: pathlib.Path, clip_seconds: float) -> bool:
    try:
        rows = len(feature_files.read(target, "features"))
    except UserError:
        return False
    if source := feature_files.source_fingerprint(target):
        return source == video.video_fingerprint(path)
    # Older files store no fingerprint of their video.
    if target.stat().st_mtime < path.stat().st_mtime:
        return False
    opened = video.Video.open(path)
    return opened.matches_v1_decoding and rows == clips.count_clips(opened, clip_seconds)
