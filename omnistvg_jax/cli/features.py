"""`omnistvg features`."""

import argparse
import collections
import logging
import pathlib

from omnistvg_jax import feature_files, outputs, progress, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.extractors import clips, hub
from omnistvg_jax.media import images, video
from omnistvg_jax.training import runtime

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    runtime.keep_compilations()
    runtime.reuse_memory()
    paths = images.find_videos(args.videos)
    [(stem, count)] = collections.Counter(path.stem for path in paths).most_common(1)
    if count > 1:
        raise UserError(f"{count} videos would share the file {stem}.npz; rename them.")
    note = {"extractor": hub.canonical(args.model), "clip_seconds": args.clip_seconds}
    before = feature_files.read_note(args.output)
    if before != note and any(args.output.glob("[!.]*.npz")):
        raise UserError(
            f"{args.output} holds features made in another way ({before or 'unknown'}). Choose "
            "another folder."
        )
    encode, faults = clips.ClipEncoder(args.model), 0
    feature_files.write_note(args.output, note)
    for path in progress.bar(paths, "Extracting", unit="video"):
        target = args.output / f"{path.stem}.npz"
        try:
            if not _is_current(target, path, args.clip_seconds):
                opened = video.Video(path)
                features = encode(opened, args.clip_seconds)
                outputs.write(target, feature_files.pack(features=features, source=opened.stamp))
        except UserError as error:
            _log.warning("%s", error)
            faults += 1
            if storage.exists(target):  # It is of the video that was there before.
                outputs.keep(target)
    if faults:
        raise UserError(f"{faults} of {len(paths)} videos could not be read; the others are done.")
    print(f"{args.output} holds the features of {len(paths)} videos.")


def _is_current(target: pathlib.Path, path: pathlib.Path, clip_seconds: float) -> bool:
    try:
        rows = len(feature_files.read(target, "features"))
    except UserError:
        return False
    if source := feature_files.source(target):
        return source == video.stamp(path)
    # Older files do not say what they were made from.
    if target.stat().st_mtime < path.stat().st_mtime:
        return False
    opened = video.Video(path)
    return opened.is_plain and rows == clips.count(opened, clip_seconds)
