"""`omnistvg features`."""

import argparse
import collections
import logging

from omnistvg_jax import feature_files, progress
from omnistvg_jax.errors import UserError
from omnistvg_jax.extractors import hub
from omnistvg_jax.extractors.clips import ClipEncoder
from omnistvg_jax.media import video
from omnistvg_jax.training import runtime

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    runtime.keep_compilations()
    runtime.reuse_memory()
    paths = video.find_videos(args.videos)
    [(stem, count)] = collections.Counter(path.stem for path in paths).most_common(1)
    if count > 1:
        raise UserError(f"{count} videos would share the file {stem}.npz; rename them.")
    note = {"extractor": hub.canonical(args.model), "clip_seconds": args.clip_seconds}
    before = feature_files.read_note(args.output)
    if before != note and any(args.output.glob("*.npz")):
        raise UserError(
            f"{args.output} holds features made in another way ({before or 'unknown'}). Choose "
            "another folder."
        )
    encode, faults = ClipEncoder(args.model), 0
    feature_files.write_note(args.output, note)
    for path in progress.bar(paths, "Extracting", unit="video"):
        target = args.output / f"{path.stem}.npz"
        if not target.exists() or target.stat().st_mtime < path.stat().st_mtime:
            try:
                feature_files.write(target, features=encode(video.Video(path), args.clip_seconds))
            except UserError as error:
                _log.warning("%s", error)
                faults += 1
    if faults:
        raise UserError(f"{faults} of {len(paths)} videos could not be read; the others are done.")
    print(f"{args.output} holds the features of {len(paths)} videos.")
