"""Every command's flags. Nothing slow is imported here, so that --help answers at once."""

import argparse
import functools
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import omnistvg_jax
from omnistvg_jax.core import limits

_OVERRIDE = "--config."
_OVERRIDES_HELP = "Set any config field with --config.FIELD=VALUE, as in --config.data.source=DIR."
_LONG_VIDEOS = "how a trained model sees a video that is too long for it"
_CHECKPOINT = "best (the latest if there is no validation split), latest or a step"
_WANDB = "also log to Weights & Biases"
Flag = Callable[..., None]  # Takes a name, its help, and argparse's options.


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
    args.overrides, args.words = overrides, ["omnistvg", *argv]
    if "coordinator" in args:
        _check_hosts(parser, args)
    if args.command == "doctor" and overrides and not args.config:
        parser.error("--config fields need a --config")
    if args.command == "ground":
        _check_ground(parser, args)
    if args.command == "app" and args.index and not args.folder:
        parser.error("--index is for --folder")
    if args.command == "export" and bool(args.workdir) == bool(args.config):
        parser.error("export needs either --workdir or --config")
    if args.command == "plan" and (bool(args.tpu) == bool(args.gpu) or (args.tpu and args.dump)):
        parser.error("give either --tpu or --gpu; --dump goes with --gpu")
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
        for name in ("clip", "csv", "coco", "start", "end"):
            if getattr(args, name) is not None:
                parser.error(f"--{name} is for one video, not for --annotations")
    elif args.sentence is None:
        parser.error('ground needs VIDEO "SENTENCE", or --annotations, --videos and --json')


def _add_engine(flag: Flag) -> None:
    flag("--workdir", "a run, an export or hf://USER/NAME; without it, the engine is zero-shot")
    flag("--long-videos", _LONG_VIDEOS, choices=("thin", "windows"), default="windows")
    flag("--nouns-only", "do without SigLIP 2, and read only the objects", action="store_true")
    _add_models(flag)
    _add_trust(flag)


def _add_trust(flag: Flag) -> None:
    flag("--trust-code", "let the run or export import code that it names", action="store_true")


def _add_models(flag: Flag, fps: float = 2.0) -> None:
    flag("--fps", "zero-shot frames a second", type=_real(0.001, limits.FPS), default=fps)
    flag(
        "--detector",
        "the zero-shot OWL-ViT, by name or folder",
        default="google/owlvit-base-patch32",
    )
    flag("--scorer", "its SigLIP 2, by name or folder; default: google/siglip2-base-patch16-224")


def _add_exports(flag: Flag) -> None:
    flag("--csv", "write a row for each box, or for each moment", type=_path, metavar="FILE")
    flag(
        "--coco", "write sampled frames and their boxes, for training", type=_path, metavar="FOLDER"
    )


def _add_hosts(flag: Flag) -> None:
    found = "insist on a TPU pod, Slurm or Open MPI, or ignore it; by default it is used if found"
    flag("--distributed", found, action=argparse.BooleanOptionalAction)
    flag("--coordinator", "the first of several hosts", type=_address, metavar="HOST:PORT")
    flag("--num_processes", "run the same command on each", type=_whole(1, 65536), metavar="N")
    flag("--process_id", "counted from 0", type=_whole(0, 65535), metavar="I")


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, not {text}")
    return text


def _seconds(text: str) -> float:
    if not re.fullmatch(r"(\d{1,9}(:[0-5]?\d){0,2})(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"must be seconds, M:SS or H:MM:SS, not {text}")
    return sum(float(part) * 60**power for power, part in enumerate(text.split(":")[::-1]))


def _between(kind: type, low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return kind(text)

    return number


_whole, _real = functools.partial(_between, int), functools.partial(_between, float)


def _path(text: str) -> pathlib.Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a path on this machine, not {text}")
    return pathlib.Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omnistvg", description="Video grounding in JAX.")
    parser.add_argument("--version", action="version", version=omnistvg_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, *, overrides: bool = False) -> Flag:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(takes_overrides=overrides)
        added.epilog = _OVERRIDES_HELP if overrides else None

        def flag(name: str, purpose: str = "", **options: Any) -> None:
            default = "default: %(default)s" if options.get("default", []) != [] else ""
            added.add_argument(name, help="; ".join(filter(None, [purpose, default])), **options)

        return flag

    def configured(name: str, purpose: str) -> Flag:
        flag = command(name, purpose, overrides=True)
        examples = "configs/omnitube.py, omnitube:demo"
        flag("--config", f"a path or a name, with a variant if wanted: {examples}", required=True)
        return flag

    flag = command("ground", "Find a sentence's span and objects in a video.", overrides=True)
    flag("source", "or a folder of images", nargs="?", type=_path, metavar="VIDEO")
    flag("sentence", "[brackets] may mark objects", nargs="?", metavar="SENTENCE")
    flag("--json", "write predictions: tubes, or .jsonl for queries", type=_path, metavar="FILE")
    flag("--video", "write an mp4 with the boxes", type=_path, metavar="FILE")
    flag("--mot", "write MOTChallenge text, or a .zip of it for CVAT", type=_path, metavar="FILE")
    flag("--clip", "cut each span from the original, with sound", type=_path, metavar="FILE.mp4")
    _add_exports(flag)
    flag("--start", "look from there: seconds, M:SS or H:MM:SS", type=_seconds, metavar="TIME")
    flag("--end", "and up to there", type=_seconds, metavar="TIME")
    flag("--subject", "give only the one best tube for the subject, always", action="store_true")
    found = "the chance of being there below which an object is not found"
    flag("--threshold", f"{found}; default: 0.5, or a trained model's own", type=_real(0, 1))
    flag("--annotations", "ground each record's caption, or each query", type=_path, metavar="FILE")
    flag("--videos", "where those records' videos are", type=_path, metavar="FOLDER")
    flag("--image-fps", "of a folder of images", type=_real(0.001, limits.FPS), default=25.0)
    _add_engine(flag)

    flag = command("search", "Find the moments that fit a sentence in a folder of videos.")
    flag("folder", "with its subfolders", type=_path, metavar="FOLDER")
    flag("sentence", metavar="SENTENCE")
    flag("--top", "the number of moments", type=_whole(1, limits.HITS), default=10, metavar="N")
    flag("--json", "print JSON", action="store_true")
    flag("--tubes", "also ground the objects in them; --coco does too", action="store_true")
    flag("--clip", "cut each from its video, with sound", type=_path, metavar="FOLDER")
    _add_exports(flag)
    flag("--index", "keep the index there, not in the cache", type=_path, metavar="FOLDER")
    _add_models(flag, fps=1.0)

    flag = command("app", "Serve a page that grounds sentences in uploaded videos.", overrides=True)
    flag("--host", "any but a loopback address asks for a password", default="127.0.0.1")
    flag("--port", type=_whole(1, 65535), default=7860)
    flag("--folder", "add a tab that searches its videos", type=_path, metavar="DIR")
    flag("--index", "keep that folder's index there, not in the cache", type=_path, metavar="DIR")
    _add_engine(flag)

    flag = configured("train", "Train a model, or continue the run in the workdir.")
    flag("--workdir", "a folder or gs://...; default: runs/CONFIG_VARIANT")
    changes = "go on with an unfinished run although its data or its code has changed"
    flag("--accept-changes", changes, action="store_true")
    flag("--wandb", _WANDB, metavar="[TEAM/]PROJECT")
    _add_hosts(flag)

    flag = command("eval", "Score a run; write predictions and a report.", overrides=True)
    flag("--workdir", required=True)
    flag("--checkpoint", _CHECKPOINT, default="best")
    flag("--split", default="test")
    flag("--long-videos", f"{_LONG_VIDEOS}; default: windows", choices=("thin", "windows"))
    flag(
        "--with-trained-videos", "also score the videos that it was trained on", action="store_true"
    )
    published = "follow the authors' test procedure, in which the labels choose the tubes"
    flag("--as-published", published, action="store_true")
    control = "a control: give each video another's sentence, and write to eval_swapped/"
    flag("--swap-sentences", control, action="store_true")
    _add_trust(flag)
    _add_hosts(flag)

    flag = command("report", "Rebuild a run's report from its stored predictions.", overrides=True)
    flag("--workdir", required=True)
    several = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY"}
    flag("--show", "videos that play beside the best and the worst four", **several)
    flag("--swap-sentences", "the control's report, in eval_swapped/", action="store_true")
    flag("--as-published", "the one that `train` wrote to eval_published/", action="store_true")
    _add_trust(flag)

    flag = command("compare", "Tabulate runs, with an interval for each one's gain on the first.")
    flag("runs", "workdirs, their eval_swapped/, or prediction files", nargs="+", metavar="RUN")
    flag("--annotations", "score the predictions against these", type=_path, metavar="FILE")
    flag("--protocol", choices=("strict", "official"), default="strict")
    flag("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    flag("--changed", "videos to list for each", type=_whole(0, 10_000), default=5, metavar="N")

    flag = command("export", "Write a run's weights and config as a small folder.", overrides=True)
    flag("--workdir")
    flag("--config", "in place of a run, one whose pretrained file has all the weights")
    flag("folder", "a new folder, which may be on gs://")
    flag("--checkpoint", _CHECKPOINT, default="best")
    _add_trust(flag)

    flag = configured("sweep", "Train over lists of overrides and seeds; write a table and a plot.")
    flag("--workdir", "gets a folder for each run", required=True)
    lists = functools.partial(flag, nargs="+", action="append", default=[])
    lists("--vary", "try each value; several give every combination", metavar=("FIELD", "VALUE"))
    lists("--case", "try these overrides together", metavar=("NAME", "FIELD=VALUE"))
    flag("--seeds", "default: the config's", nargs="+", type=_whole(0, 2**31 - 1))
    flag("--points", "validations in each run", type=_whole(1, 1000), default=5)
    flag("--wandb", _WANDB, metavar="[TEAM/]PROJECT")
    _add_hosts(flag)

    flag = configured("plan", "Compile the training step for TPUs or a GPU; see whether it fits.")
    flag("--tpu", "v5e:2x4, v4:2x4x4, ...", metavar="KIND:SHAPE")
    flag("--gpu", "h100, a100, l4 or t4", metavar="CARD")
    flag("--frames", "default: data.max_frames", type=_whole(1, 4096))
    flag("--dump", "write the GPU's gradient program as text", type=_path, metavar="FILE")
    flag("--json", "print JSON", action="store_true")

    flag = command("doctor", "Check this machine's software, gradients and speed.", overrides=True)
    flag("--quick", "only the versions, the devices and the gradients", action="store_true")
    flag("--json", "write each result there as it comes", type=_path, metavar="FILE")
    flag("--config", "check this config's gradients, in place of two small models'")
    flag("--frames", "of the videos in that check", type=_whole(2, 4096), default=4)
    _add_hosts(flag)

    flag = command("check", "List every problem of a data set, with its fix.", overrides=True)
    flag("folder", type=_path)
    flag("--config", "the config that will read it; default: by the layout")
    flag("--no-decode", "only see that the videos are there", action="store_true")
    flag("--sheet", "draw a contact sheet", type=_path, metavar="FILE.png")
    flag("--json", "print JSON", action="store_true")

    flag = command("convert", "Turn MOTChallenge tracks and sentences into BOSTVG's layout.")
    flag("sentences", "a CSV with the columns video and sentence", type=_path)
    flag("folder", "gets annos/ and videos/", type=_path)
    flag("--videos", type=_path, required=True, metavar="FOLDER")
    flag("--tracks", type=_path, required=True, metavar="FOLDER")

    flag = configured("prepare", "Decode the videos ahead of training.")
    flag("--split", "default: every split of the source")
    flag("--long-videos", "as `eval` will be given it", choices=("thin", "windows"))

    flag = configured("bench", "Measure speed and memory, on random data and weights.")
    flag("--frames", type=_whole(1, 4096), default=64)
    flag("--batch", "videos on each device", type=_whole(1, 4096), default=1)
    flag("--repeats", type=_whole(1, 10_000), default=5)
    flag("--parts", "split the training step by part", action="store_true")
    flag("--trace", "keep a profiler trace there", type=_path, metavar="DIR")
    flag("--pipeline", "time the loader on the config's data instead", action="store_true")
    flag("--json", "print JSON", action="store_true")

    flag = command("features", "Extract CLIP features from a folder of videos, for RGTR.")
    flag("videos", "a folder", type=_path)
    flag("output", "gets a .npz file for each video", type=_path)
    flag("--model", "a Hugging Face name or a folder", default="openai/clip-vit-base-patch32")
    flag("--clip-seconds", "for each feature", type=_real(0.01, 3600), default=1.0)

    flag = command("refit", "Fit the zero-shot engine's weights to sentences of one object each.")
    flag("annotations", "in BOSTVG's format", type=_path)
    flag("--videos", type=_path, required=True, metavar="FOLDER")
    flag("--json", "gets the weights", type=_path, required=True, metavar="FILE")
    _add_models(flag)

    flag = command("score", "Score predictions against annotations.")
    flag("annotations", type=_path)
    flag("predictions", ".json for tubes, .jsonl for moments", type=_path)
    flag("--protocol", choices=("strict", "official"), default="strict")
    flag("--json", "print JSON, with each video's scores", action="store_true")

    flag = command("generate", "Write demo videos of moving shapes in BOSTVG's layout.")
    flag("folder", type=_path)
    flag("--videos", "in each split", type=_whole(1, 100_000), default=100)
    flag("--seed", type=_whole(0, 2**32 - 1), default=0)
    return parser
