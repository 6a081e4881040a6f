"""Every command's flags. Nothing slow is imported here, so that --help answers at once."""

import argparse
import pathlib
from collections.abc import Callable, Sequence

import omnistvg_jax
from omnistvg_jax import limits

_OVERRIDE = "--config."
_OVERRIDES_HELP = "Set any config field with --config.FIELD=VALUE, as in --config.data.source=DIR."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, with the `--config.FIELD` ones as the dictionary `overrides`."""
    parser = _parser()
    overrides, others, words = {}, [], iter(argv)
    for word in words:
        if word.startswith(_OVERRIDE):
            name, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            overrides[name] = value if equals else next(words, "--")
            if not equals and overrides[name].startswith("--"):
                parser.error(f"{word} needs a value, as in {word}=VALUE")
        else:
            others.append(word)
    args = parser.parse_args(others)
    if overrides and not args.takes_overrides:
        parser.error(f"{args.command} takes no --config fields")
    args.overrides = overrides
    if "coordinator" in args:
        _check_hosts(parser, args)
    if args.command == "ground":
        _check_ground(parser, args)
    return args


def _check_hosts(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    given = [value is not None for value in (args.coordinator, args.num_processes, args.process_id)]
    if any(given) and not all(given):
        parser.error("--coordinator, --num_processes and --process_id go together")
    if all(given) and args.process_id >= args.num_processes:
        parser.error("--process_id counts from 0, and must be below --num_processes")


def _check_ground(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.annotations or args.videos:
        if not (args.annotations and args.videos and args.json):
            parser.error("--annotations, --videos and --json go together")
        if args.source or args.video or args.mot:
            parser.error("VIDEO, --video and --mot are for one video, not for --annotations")
    elif args.sentence is None:
        parser.error('ground needs VIDEO "SENTENCE", or --annotations, --videos and --json')


def _add_engine(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine", "The default is zero-shot, and needs no training.")
    group.add_argument("--workdir", help="a run, an exported folder or a Hugging Face name")
    group.add_argument(
        "--fps",
        type=_real(0.001, limits.FPS),
        default=2.0,
        help="zero-shot frames a second; default: 2",
    )
    group.add_argument(
        "--detector",
        default="google/owlvit-base-patch32",
        help="the zero-shot OWL-ViT, by name or folder; default: %(default)s",
    )


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each.")
    group.add_argument(
        "--distributed", action="store_true", help="let JAX find a TPU pod's or Slurm job's hosts"
    )
    group.add_argument("--coordinator", type=_address, metavar="HOST:PORT", help="the first host")
    group.add_argument("--num_processes", type=_whole(1, 65536), metavar="N")
    group.add_argument("--process_id", type=_whole(0, 65535), metavar="I")


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, not {text}")
    return text


def _whole(low: int, high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return number


def _real(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return float(text)

    return number


def _path(text: str) -> pathlib.Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a path on this machine, not {text}")
    return pathlib.Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omnistvg", description="Video grounding in JAX.")
    parser.add_argument("--version", action="version", version=omnistvg_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, *, overrides: bool = False) -> argparse.ArgumentParser:
        epilog = _OVERRIDES_HELP if overrides else None
        added = commands.add_parser(
            name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False
        )
        added.set_defaults(takes_overrides=overrides)
        return added

    def configured(name: str, purpose: str) -> argparse.ArgumentParser:
        added = command(name, purpose, overrides=True)
        added.add_argument(
            "--config",
            required=True,
            help="a path or a name, with a variant if wanted: configs/omnitube.py, omnitube:demo",
        )
        return added

    ground = command("ground", "Find a sentence's span and objects in a video.", overrides=True)
    ground.add_argument(
        "source", nargs="?", type=_path, metavar="VIDEO", help="or a folder of images"
    )
    ground.add_argument(
        "sentence", nargs="?", metavar="SENTENCE", help="[brackets] may mark objects"
    )
    for flag, purpose in {
        "--json": "write predictions in BOSTVG's format",
        "--video": "write an mp4 with the boxes",
        "--mot": "write MOTChallenge text, or a .zip of it for CVAT",
        "--annotations": "ground the caption of each record",
    }.items():
        ground.add_argument(flag, type=_path, metavar="FILE", help=purpose)
    ground.add_argument(
        "--videos", type=_path, metavar="FOLDER", help="where those records' videos are"
    )
    ground.add_argument(
        "--image-fps",
        type=_real(0.001, limits.FPS),
        default=25.0,
        help="of a folder of images; default: 25",
    )
    _add_engine(ground)

    app = command("app", "Serve a page that grounds sentences in uploaded videos.", overrides=True)
    app.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    app.add_argument("--port", type=_whole(1, 65535), default=7860, help="default: 7860")
    _add_engine(app)

    train = configured("train", "Train a model, or continue the run in the workdir.")
    train.add_argument("--workdir", help="a folder or gs://...; default: runs/CONFIG_VARIANT")
    _add_hosts(train)

    evaluate = command("eval", "Score a run; write predictions and a report.", overrides=True)
    evaluate.add_argument("--workdir", required=True)
    evaluate.add_argument(
        "--checkpoint",
        default="best",
        help="best (the default; the latest if there is no validation split), latest or a step",
    )
    evaluate.add_argument("--split", default="test", help="default: test")
    evaluate.add_argument(
        "--as-published",
        action="store_true",
        help="follow the authors' test procedure, in which the labels choose the tubes",
    )
    evaluate.add_argument(
        "--swap-sentences",
        action="store_true",
        help="a control: give each video another's sentence, and write to eval_swapped/",
    )
    _add_hosts(evaluate)

    export = command(
        "export", "Write a run's weights and config as a small folder.", overrides=True
    )
    export.add_argument("--workdir", required=True)
    export.add_argument("folder", help="a new folder, which may be on gs://")
    export.add_argument("--checkpoint", default="best", help="best (the default), latest or a step")

    sweep = configured(
        "sweep", "Train over lists of overrides and seeds; write a table and a plot."
    )
    sweep.add_argument("--workdir", required=True, help="gets a folder for each run")
    sweep.add_argument(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("FIELD", "VALUE"),
        help="try each value; several --vary give every combination",
    )
    sweep.add_argument(
        "--case",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "FIELD=VALUE"),
        help="try these overrides together",
    )
    sweep.add_argument(
        "--seeds", nargs="+", type=_whole(0, 2**31 - 1), help="default: the config's"
    )
    sweep.add_argument(
        "--points", type=_whole(1, 1000), default=5, help="validations in each run; default: 5"
    )
    _add_hosts(sweep)

    plan = configured("plan", "Compile the training step for a TPU slice, and see whether it fits.")
    plan.add_argument("--tpu", required=True, metavar="KIND:SHAPE", help="v5e:2x4, v4:2x4x4, ...")
    plan.add_argument("--json", action="store_true", help="print JSON")

    check = command("check", "List every problem of a data set, with its fix.", overrides=True)
    check.add_argument("folder", type=_path)
    check.add_argument("--config", help="the config that will read it; default: by the layout")
    check.add_argument(
        "--no-decode", action="store_true", help="only see that the videos are there"
    )
    check.add_argument("--sheet", type=_path, metavar="FILE.png", help="draw a contact sheet")
    check.add_argument("--json", action="store_true", help="print JSON")

    convert = command("convert", "Turn MOTChallenge tracks and sentences into BOSTVG's layout.")
    convert.add_argument("sentences", type=_path, help="a CSV with the columns video and sentence")
    convert.add_argument("folder", type=_path, help="gets annos/ and videos/")
    convert.add_argument("--videos", type=_path, required=True, metavar="FOLDER")
    convert.add_argument("--tracks", type=_path, required=True, metavar="FOLDER")

    prepare = configured("prepare", "Decode the videos ahead of training.")
    prepare.add_argument("--split", help="default: every split of the source")

    bench = configured("bench", "Measure speed and memory, on random data and weights.")
    bench.add_argument("--frames", type=_whole(1, 4096), default=64, help="default: 64")
    bench.add_argument(
        "--batch", type=_whole(1, 4096), default=1, help="videos on each device; default: 1"
    )
    bench.add_argument("--repeats", type=_whole(1, 10_000), default=5, help="default: 5")
    bench.add_argument("--parts", action="store_true", help="split the training step by part")
    bench.add_argument("--trace", type=_path, metavar="DIR", help="keep a profiler trace there")
    bench.add_argument(
        "--pipeline", action="store_true", help="time the loader on the config's data instead"
    )
    bench.add_argument("--json", action="store_true", help="print JSON")

    features = command("features", "Extract CLIP features from a folder of videos, for RGTR.")
    features.add_argument("videos", type=_path, help="a folder")
    features.add_argument("output", type=_path, help="gets a .npz file for each video")
    features.add_argument(
        "--model",
        default="openai/clip-vit-base-patch32",
        help="a Hugging Face name or a folder; default: %(default)s",
    )
    features.add_argument(
        "--clip-seconds", type=_real(0.01, 3600), default=1.0, help="for each feature; default: 1"
    )

    score = command("score", "Score predictions against annotations.")
    score.add_argument("annotations", type=_path)
    score.add_argument("predictions", type=_path, help=".json for tubes, .jsonl for moments")
    score.add_argument("--protocol", choices=("strict", "official"), default="strict")
    score.add_argument("--json", action="store_true", help="print JSON, with each video's scores")

    generate = command("generate", "Write demo videos of moving shapes in BOSTVG's layout.")
    generate.add_argument("folder", type=_path)
    generate.add_argument(
        "--videos", type=_whole(1, 100_000), default=100, help="in each split; default: 100"
    )
    generate.add_argument("--seed", type=_whole(0, 2**32 - 1), default=0)
    return parser
