"""`omnistvg ground`, and `omnistvg refit`, which fits the zero-shot engine's weights."""

import argparse
import functools
import pathlib
from collections.abc import Callable, Iterable

from omnistvg_jax.cli import process
from omnistvg_jax.cli.arguments import OBJECT_VIDEO_FLAGS
from omnistvg_jax.cli.prompts import TypedPrompt
from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.formats import annotations, coco, davis
from omnistvg_jax.inference import batch, referring
from omnistvg_jax.inference.grounder import Grounder, load_runner
from omnistvg_jax.inference.labelling import Tracker
from omnistvg_jax.inference.result import Result, davis_folder
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases
from omnistvg_jax.media import cutting, images
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.masks.prompts import Prompt
from omnistvg_jax.models.masks.refiner import MaskRefiner
from omnistvg_jax.models.masks.tracker import MaskTracker
from omnistvg_jax.models.zero_shot import fit_weights
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.pretrained import detector, scorer

_OUTPUT_FILE_FLAGS = "json", "mot", "csv", "video", "clip", *OBJECT_VIDEO_FLAGS
_STOPPED = "Stopped by SIGTERM. Run the same command to resume."
_MODEL_FILES = "config.json", "assets.json", "tokenizer*.json", "checkpoints", "*model*.[bs]*"


def load(args: argparse.Namespace) -> Runner:
    """Sets up the process, and loads the engine that the flags name."""
    process.start(args)
    options = args.overrides, args.long_videos, args.scorer, args.nouns_only, args.trust_code
    return load_runner(args.workdir, args.fps, args.detector, *options, args.verifier)


def mask_tracker(args: argparse.Namespace) -> MaskTracker:
    return MaskTracker.named(args.segmenter, args.mask_size)


def ground_video(args: argparse.Namespace) -> None:
    # Loading a model is slow, so whatever can be checked without one is checked first.
    _check_outputs(args, [args.source])
    with error_context(str(args.source)):
        phrases.check_sentence(args.sentence)
    (video := Video.open(args.source, args.image_fps)).frames_between(args.start, args.end)
    for path in filter(None, map(vars(args).get, ("clip", *OBJECT_VIDEO_FLAGS))):
        cutting.check_name(path)
    if args.coco:
        coco.check(args.coco)
    if args.davis:
        images.check_outputs([davis_folder(args.davis, args.source) / "frame.png"], [args.source])

    options = {name: getattr(args, name) for name in ("image_fps", "start", "end")}
    if args.prompts:
        prompts = [_to_prompt(typed, video) for typed in args.prompts]
        process.start(args)
        tracker = Tracker(segmenter=args.segmenter, mask_size=args.mask_size)
        result = tracker.track(args.source, args.sentence, prompts, **options)
    else:
        options |= {name: getattr(args, name) for name in ("subject", "threshold", "masks")}
        options["whole_video"], masks = args.whole_video or bool(args.davis), mask_tracker(args)
        result = Grounder(load(args), masks).ground(args.source, args.sentence, **options)
    print(result)
    for count in result.count() if args.count else ():
        print(f"Count of {count}")
    _save(result, args)


def _save(result: Result, args: argparse.Namespace) -> None:
    result._numbered(args.keep)  # A wrong number is refused before any file is written.
    savers: dict[str, Callable[[pathlib.Path], list[pathlib.Path] | None]] = {
        **{name: getattr(result, f"save_{name}") for name in ("json", "mot", "csv", "video")},
        "clip": functools.partial(result.save_clip, margin=args.margin),
        "coco": result.save_coco,
        "davis": result.save_davis,
        "trails": functools.partial(result.save_trails, keep=args.keep),
        "follow": functools.partial(result.save_following, keep=args.keep),
        "blur_others": functools.partial(result.save_blurred, keep=args.keep, others=True),
        "blur": functools.partial(result.save_blurred, keep=args.keep),
    }
    for flag, save in savers.items():
        if not (path := getattr(args, flag)):
            continue
        if flag == "clip" and not result.span:
            print(f"Did not write {path}: there is no span to cut.")
        elif flag == "follow" and not result.objects:
            print(f"Did not write {path}: there is no object to follow.")
        else:
            for written in save(path) or [path]:
                print(f"Wrote {written}")
    if args.blur or args.blur_others:
        print("Watch a blurred video before you share it: what the detector misses stays visible.")


def _to_prompt(typed: TypedPrompt, video: Video) -> Prompt:
    frame = video.frames_between(typed.seconds, None).start if typed.frame is None else typed.frame
    return Prompt(frame, word=typed.word, **{typed.kind: typed.place})


def _load_for_batch(args: argparse.Namespace) -> Runner:
    whole_video, tracker = args.whole_video or bool(args.davis), mask_tracker(args)
    runner = load(args)
    runner.options = DecodeOptions(args.subject, args.threshold)
    runner.refiners = [MaskRefiner(tracker, whole_video)] * (args.masks or whole_video)
    return runner


def _segment_expressions(args: argparse.Namespace) -> None:
    expressions = davis.read_expressions(args.annotations)
    videos = {args.videos / one.video for one in expressions}
    outputs.check(
        [args.davis / one.video / "frame.png" for one in expressions[:1]], [*videos, args.videos]
    )
    runner = _load_for_batch(args)
    with process.raise_on_sigterm(_STOPPED):
        failed = referring.segment_all(runner, expressions, args.videos, args.davis, args.image_fps)
    print(runner.engine.NAME)
    print(f"Wrote the masks of {len(expressions) - failed} sentences to {args.davis}.")
    if failed:
        raise UserError(f"{failed} of {len(expressions)} sentences could not be grounded.")


def ground_annotations(args: argparse.Namespace) -> None:
    if not args.videos.is_dir():
        raise UserError(f"{args.videos} is not a folder.")
    if davis.holds_expressions(args.annotations) != bool(args.davis):
        raise UserError("A meta_expressions.json goes with --davis, and other files with --json.")
    if args.davis:
        return _segment_expressions(args)
    job = batch.read_job(args.annotations, args.videos, args.json)
    _check_outputs(args, [*job.input_files, *map(job.video_path, job.requests)])
    runner = _load_for_batch(args)
    with process.raise_on_sigterm(_STOPPED):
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


def _check_outputs(args: argparse.Namespace, inputs: Iterable[pathlib.Path]) -> None:
    """Rejects an output that would overwrite an input or a model's file, and makes the folders."""
    flags = vars(args)
    names = filter(None, map(flags.get, ("workdir", "detector", "scorer", "verifier", "segmenter")))
    models = [pathlib.Path(name).expanduser() for name in names]
    files = list(filter(None, map(flags.get, _OUTPUT_FILE_FLAGS)))
    targets = files + (coco.files(args.coco) if flags.get("coco") else [])
    outputs.check(targets, [p for m in models for pattern in _MODEL_FILES for p in m.glob(pattern)])
    images.check_outputs(targets, inputs)
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
