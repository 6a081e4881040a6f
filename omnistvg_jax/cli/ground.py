"""`omnistvg ground`."""

import argparse
import pathlib
from collections.abc import Iterable

from omnistvg_jax import outputs, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import within
from omnistvg_jax.grounding import batch, phrases
from omnistvg_jax.grounding.grounder import Grounder
from omnistvg_jax.media.images import files_of
from omnistvg_jax.media.video import Video
from omnistvg_jax.training import runtime

_MODEL_FILES = ("config.json", "assets.json", "tokenizer*.json", "checkpoints", "*model*.[bs]*")


def load(args: argparse.Namespace) -> Grounder:
    runtime.keep_compilations()
    runtime.reuse_memory()
    return Grounder.load(
        args.workdir, fps=args.fps, detector=args.detector, overrides=args.overrides
    )


def run(args: argparse.Namespace) -> None:
    if args.annotations:
        _ground_all(args)
        return
    _check_outputs(args, [args.source])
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


def _check_outputs(args: argparse.Namespace, sources: Iterable[pathlib.Path]) -> None:
    model = pathlib.Path(args.workdir or args.detector).expanduser()
    inputs = [path for pattern in _MODEL_FILES for path in model.glob(pattern)]
    inputs += [file for source in sources if storage.exists(source) for file in files_of(source)]
    targets = [path for path in (args.json, args.video, args.mot) if path]
    outputs.check(targets, inputs)
    for path in targets:
        path.parent.mkdir(parents=True, exist_ok=True)


def _ground_all(args: argparse.Namespace) -> None:
    requests = batch.read_requests(args.annotations)
    if not args.videos.is_dir():
        raise UserError(f"{args.videos} is not a folder.")
    videos = {args.videos / (request.video or key) for key, request in requests.items()}
    _check_outputs(args, [args.annotations, *videos])
    records, note = batch.ground_all(load(args), requests, args.videos, args.json, args.image_fps)
    if records:
        empty = sum(record["end_frame"] < record["st_frame"] for record in records.values())
        print(note)
        print(f"Wrote {len(records)} records to {args.json}; nothing was found in {empty}.")
    if failed := len(requests) - len(records):
        raise UserError(f"{failed} of {len(requests)} videos could not be grounded.")
