"""`omnistvg ground`."""

import argparse
import pathlib
import signal
from collections.abc import Iterable

from omnistvg_jax.cli import process
from omnistvg_jax.core import outputs, storage
from omnistvg_jax.core.errors import TerminatedError, UserError
from omnistvg_jax.core.fields import within
from omnistvg_jax.inference import batch
from omnistvg_jax.inference.grounder import Grounder, load_runner
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases
from omnistvg_jax.media.images import files_of
from omnistvg_jax.media.video import Video

_MODEL_FILES = ("config.json", "assets.json", "tokenizer*.json", "checkpoints", "*model*.[bs]*")


def load(args: argparse.Namespace) -> Runner:
    process.start(args)
    return load_runner(args.workdir, args.fps, args.detector, args.overrides, args.long_videos)


def one_video(args: argparse.Namespace) -> None:
    _check_outputs(args, [args.source])
    with within(str(args.source)):  # Before the model takes its time to load.
        phrases.check_sentence(args.sentence)
    Video.open(args.source)
    result = Grounder(load(args)).ground(args.source, args.sentence, image_fps=args.image_fps)
    print(result)
    savers = result.save_json, result.save_mot, result.save_video
    for path, save in zip((args.json, args.mot, args.video), savers, strict=True):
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


def every_record(args: argparse.Namespace) -> None:
    requests = batch.read_requests(args.annotations)
    if not args.videos.is_dir():
        raise UserError(f"{args.videos} is not a folder.")
    videos = {args.videos / (request.video or key) for key, request in requests.items()}
    _check_outputs(args, [args.annotations, *videos])
    runner, before = load(args), signal.signal(signal.SIGTERM, _stop)
    try:
        records = batch.ground_all(runner, requests, args.videos, args.json, args.image_fps)
    finally:
        signal.signal(signal.SIGTERM, before)
    if records:
        empty = sum(record["end_frame"] < record["st_frame"] for record in records.values())
        print(runner.engine.NAME)
        print(f"Wrote {len(records)} records to {args.json}; nothing was found in {empty}.")
    if failed := len(requests) - len(records):
        raise UserError(f"{failed} of {len(requests)} videos could not be grounded.")


def _stop(*_: object) -> None:
    raise TerminatedError("Stopped by SIGTERM. The same command goes on from here.")
