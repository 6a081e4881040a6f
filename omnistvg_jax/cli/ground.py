"""`omnistvg ground`."""

import argparse
import logging

from omnistvg_jax import annotations, progress, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import field, whole, within
from omnistvg_jax.grounding import phrases
from omnistvg_jax.grounding.grounder import Grounder
from omnistvg_jax.media.video import Video
from omnistvg_jax.training import runtime

_log = logging.getLogger(__name__)


def load(args: argparse.Namespace) -> Grounder:
    runtime.keep_compilations()
    runtime.reuse_memory()
    return Grounder.load(
        args.workdir, fps=args.fps, detector=args.detector, overrides=args.overrides
    )


def run(args: argparse.Namespace) -> None:
    outputs = [path for path in (args.json, args.video, args.mot) if path]
    taken = {(args.annotations or args.source).resolve()}
    for path in outputs:
        if path.resolve() in taken or path.is_dir():
            raise UserError(f"{path} is an input, a folder or another output; choose another name.")
        taken.add(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)
    if args.annotations:
        _ground_all(args)
        return
    with within(str(args.source)):  # Before the model takes its time to load.
        phrases.check_sentence(args.sentence)
    Video(args.source)
    result = load(args).ground(args.source, args.sentence, image_fps=args.image_fps)
    print(result)
    savers = (
        (args.json, result.save_json),
        (args.mot, result.save_mot),
        (args.video, result.save_video),
    )
    for path, save in savers:
        if path:
            save(path)
            print(f"Wrote {path}")


def _ground_all(args: argparse.Namespace) -> None:
    records, captions = storage.read_json(args.annotations), {}
    if not isinstance(records, dict) or not records:
        raise UserError(f'{args.annotations} must map video names to {{"caption": ...}}.')
    for key, record in records.items():
        with within(f"{args.annotations}, video {key!r}"):
            caption, count = field(record, "caption", str), record.get("img_num")
            captions[key] = caption, None if count is None else whole(count, "img_num")
    if not args.videos.is_dir():
        raise UserError(f"{args.videos} is not a folder.")
    grounder, found, note = load(args), {}, ""
    try:
        for key, (caption, count) in progress.bar(captions.items(), "Grounding", unit="video"):
            try:
                result = grounder._ground(args.videos / key, caption, args.image_fps, count)
                found[key], note = result._grounding, result.notes[0]
            except UserError as error:
                _log.warning("%s", error)
    finally:
        if found:  # An interruption keeps what was done.
            annotations.write_groundings(args.json, found)
    empty = sum(grounding.end <= grounding.start for grounding in found.values())
    if found:
        print(
            note,
            f"Wrote {len(found)} records to {args.json}; nothing was found in {empty}.",
            sep="\n",
        )
    if len(found) < len(captions):
        raise UserError(
            f"{len(captions) - len(found)} of {len(captions)} videos could not be grounded."
        )
