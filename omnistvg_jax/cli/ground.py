"""`omnistvg ground`, and `refit`, which fits its weights."""

import argparse
import pathlib
from collections.abc import Iterable

from omnistvg_jax.cli import process
from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.formats import annotations, coco
from omnistvg_jax.inference import batch
from omnistvg_jax.inference.grounder import Grounder, load_runner
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases
from omnistvg_jax.media import cutting, images
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot import fit_weights
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.pretrained import detector, scorer

_FILES = "json", "mot", "csv", "video", "clip"
_MODEL_FILES = ("config.json", "assets.json", "tokenizer*.json", "checkpoints", "*model*.[bs]*")


def load(args: argparse.Namespace) -> Runner:
    process.start(args)
    trained, second = (args.overrides, args.long_videos), (args.scorer, args.nouns_only)
    return load_runner(args.workdir, args.fps, args.detector, *trained, *second, args.trust_code)


def one_video(args: argparse.Namespace) -> None:
    _check_outputs(args, [args.source])
    with error_context(str(args.source)):  # Before the model takes its time to load.
        phrases.check_sentence(args.sentence)
    Video.open(args.source, args.image_fps).frames_between(args.start, args.end)
    if args.clip:
        cutting.check_name(args.clip)
    if args.coco:
        coco.check(args.coco)
    options = "image_fps", "subject", "threshold", "start", "end"
    asked = {name: getattr(args, name) for name in options}
    result = Grounder(load(args)).ground(args.source, args.sentence, **asked)
    print(result)
    for kind in (*_FILES, "coco"):
        if kind == "clip" and args.clip and not result.span:
            print(f"Did not write {args.clip}: there is no span to cut.")
        elif path := getattr(args, kind):
            for written in getattr(result, f"save_{kind}")(path) or [path]:
                print(f"Wrote {written}")


def _check_outputs(args: argparse.Namespace, sources: Iterable[pathlib.Path]) -> None:
    flags = vars(args)
    named = filter(None, map(flags.get, ("workdir", "detector", "scorer")))
    models = [pathlib.Path(name).expanduser() for name in named]
    inputs = [path for model in models for pattern in _MODEL_FILES for path in model.glob(pattern)]
    files = list(filter(None, map(flags.get, _FILES)))
    targets = files + (coco.files(args.coco) if flags.get("coco") else [])
    outputs.check(targets, inputs)
    images.check_outputs(targets, sources)
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)


def every_record(args: argparse.Namespace) -> None:
    if not args.videos.is_dir():
        raise UserError(f"{args.videos} is not a folder.")
    job = batch.read(args.annotations, args.videos, args.json)
    _check_outputs(args, [*job.inputs, *map(job.video, job.requests)])
    runner = load(args)
    runner.options = DecodeOptions(args.subject, args.threshold)
    with process.stoppable("Stopped by SIGTERM. The same command goes on from here."):
        records = batch.ground_all(runner, job, args.image_fps)
    if records:
        empty = sum(map(job.is_empty, records.values()))
        print(runner.engine.NAME)
        print(f"Wrote {len(records)} records to {args.json}; nothing was found in {empty}.")
    if failed := len(job.requests) - len(records):
        raise UserError(f"{failed} of {len(job.requests)} videos could not be grounded.")


def refit(args: argparse.Namespace) -> None:
    records = annotations.read_annotations(args.annotations)
    videos = {args.videos / (record.video or key) for key, record in records.items()}
    _check_outputs(args, [args.annotations, *videos])
    process.start(args)
    models = detector.Detector(args.detector), scorer.Scorer(args.scorer or scorer.DEFAULT)
    count = fit_weights.refit(ZeroShot(args.fps, *models), records, args.videos, args.json)
    print(f"Wrote the weights that fit {count} sentences to {args.json}.")
