"""Every command's flags. Nothing slow is imported here, so that --help answers at once."""

import argparse
import functools
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import omnistvg_jax
from omnistvg_jax.cli import prompts
from omnistvg_jax.core import limits

_OVERRIDE_PREFIX = "--config."
_OVERRIDES_HELP = "Set any config field with --config.FIELD=VALUE, as in --config.data.source=DIR."
_LONG_VIDEOS = "run a long video in overlapping windows, or thin it to a lower frame rate"
_CHECKPOINT = "best (the latest if there is no validation split), latest or a step"
_WANDB = "also log to Weights & Biases"
OBJECT_VIDEO_FLAGS = "trails", "follow", "blur", "blur_others"
AddFlag = Callable[..., None]  # Takes a name, its help text, and argparse's options.


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, with the `--config.FIELD` ones as the dictionary `overrides`."""
    parser = _parser()
    overrides, others, words = {}, [], iter(argv)
    for word in words:
        if word.startswith(_OVERRIDE_PREFIX):
            name, equals, value = word.removeprefix(_OVERRIDE_PREFIX).partition("=")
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
    if args.command == "scaling" and args.throughput:
        for name in ("batches", "target", "budget", "case", "seeds", "wandb"):
            if getattr(args, name) not in (None, []):
                parser.error(f"--throughput trains no run, so --{name} has no use")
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
    if args.keep and not any(getattr(args, name) for name in OBJECT_VIDEO_FLAGS):
        parser.error("--keep is for --trails, --follow, --blur or --blur-others")
    if args.follow and len(set(args.keep)) > 1:
        parser.error("--follow follows one object, so --keep takes one number with it")
    if args.prompts:
        for name in ("annotations", "workdir", "subject", "threshold"):
            if getattr(args, name) not in (None, False):
                parser.error(f"--box and --point choose the objects, so --{name} has no use")
    if args.annotations or args.videos:
        if not (args.annotations and args.videos and bool(args.json) != bool(args.davis)):
            parser.error("--annotations, --videos and either --json or --davis go together")
        if args.source or args.video or args.mot:
            parser.error("VIDEO, --video and --mot are for one video, not for --annotations")
        for name in ("clip", "csv", "coco", "start", "end", "count", *OBJECT_VIDEO_FLAGS):
            if (value := getattr(args, name)) is not None and value is not False:
                parser.error(f"--{name.replace('_', '-')} is for one video, not for --annotations")
    elif args.sentence is None:
        parser.error('ground needs VIDEO "SENTENCE", or --annotations, --videos and --json')


def _add_engine_flags(flag: AddFlag) -> None:
    flag("--workdir", "a run, an export or hf://USER/NAME; default: the zero-shot engine")
    flag("--long-videos", _LONG_VIDEOS, choices=("thin", "windows"), default="windows")
    flag("--nouns-only", "detect only the nouns, without SigLIP 2", action="store_true")
    _add_zero_shot_flags(flag)
    _add_verifier_flag(flag)
    _add_segmenter_flags(flag)
    _add_trust_flag(flag)


def _add_verifier_flag(flag: AddFlag) -> None:
    default = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    flag("--verifier", f"SmolVLM2's name or folder, or none to check nothing; default: {default}")


def _add_threshold_flag(flag: AddFlag) -> None:
    help_text = "the chance below which nothing is reported; default: the engine's or model's own"
    flag("--threshold", help_text, type=_float(0, 1), metavar="P")


def _add_margin_flag(flag: AddFlag) -> None:
    help_text = "the time that a clip shows before its event, and after it"
    flag("--margin", help_text, type=_float(0, limits.SECONDS), default=3.0, metavar="SECONDS")


def _add_object_flags(flag: AddFlag) -> None:
    flag("--count", "print how many objects there are, at once and in all", action="store_true")
    video = functools.partial(flag, type=_path, metavar="FILE.mp4")
    video("--trails", "draw each object's path, in a colour of its own")
    video("--follow", "crop the video around one object")
    video("--blur", "blur the sentence's objects, except those of --keep")
    video("--blur-others", "blur everyone but the sentence's objects, or but those of --keep")
    help_text = "choose objects by their numbers, as in 6 or 2,6"
    flag("--keep", help_text, type=_object_numbers, action="extend", default=[], metavar="N")


def _object_numbers(text: str) -> list[int]:
    if not re.fullmatch(r"\s*#?\d{1,9}([\s,]+#?\d{1,9})*[\s,]*", text):
        raise argparse.ArgumentTypeError(f"must be objects' numbers, as in 6 or 2,6, not {text}")
    return list(map(int, re.findall(r"\d+", text)))


def _add_segmenter_flags(flag: AddFlag) -> None:
    flag("--segmenter", "SAM 2.1's name or folder; default: facebook/sam2.1-hiera-tiny")
    size = "the side at which it sees a frame; default: 512 on a CPU, and otherwise 1024"
    flag("--mask-size", size, type=int, metavar="PIXELS")


def _add_trust_flag(flag: AddFlag) -> None:
    flag("--trust-code", "let the run or export import code that it names", action="store_true")


def _add_zero_shot_flags(flag: AddFlag, fps: float = 2.0) -> None:
    flag("--fps", "zero-shot sampling rate", type=_float(0.001, limits.FPS), default=fps)
    flag("--detector", "OWL-ViT's name or folder", default="google/owlvit-base-patch32")
    flag("--scorer", "SigLIP 2's name or folder; default: google/siglip2-base-patch16-224")


def _add_export_flags(flag: AddFlag) -> None:
    flag("--csv", "write a row for each box, or for each moment", type=_path, metavar="FILE")
    flag("--coco", "write frames, boxes and masks as COCO's", type=_path, metavar="FOLDER")
    flag("--masks", "give each object a mask on every frame, with SAM 2.1", action="store_true")


def _add_host_flags(flag: AddFlag) -> None:
    help_text = "require or ignore a TPU pod, Slurm or Open MPI job; default: use one if found"
    flag("--distributed", help_text, action=argparse.BooleanOptionalAction)
    flag("--coordinator", "the address of the first host", type=_address, metavar="HOST:PORT")
    flag("--num_processes", "the number of hosts", type=_integer(1, 65536), metavar="N")
    flag("--process_id", "this host's index, from 0", type=_integer(0, 65535), metavar="I")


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


_integer, _float = functools.partial(_between, int), functools.partial(_between, float)


def _path(text: str) -> pathlib.Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a path on this machine, not {text}")
    return pathlib.Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omnistvg", description="Video grounding in JAX.")
    parser.add_argument("--version", action="version", version=omnistvg_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, help_text: str, *, overrides: bool = False) -> AddFlag:
        subparser = commands.add_parser(
            name, help=help_text, description=help_text, allow_abbrev=False
        )
        subparser.set_defaults(takes_overrides=overrides)
        subparser.epilog = _OVERRIDES_HELP if overrides else None

        def flag(name: str, help_text: str = "", **options: Any) -> None:
            default = "default: %(default)s" if options.get("default", []) != [] else ""
            subparser.add_argument(
                name, help="; ".join(filter(None, [help_text, default])), **options
            )

        return flag

    def command_with_config(name: str, help_text: str) -> AddFlag:
        flag = command(name, help_text, overrides=True)
        flag("--config", "PATH[:VARIANT] or NAME[:VARIANT], as in omnitube:demo", required=True)
        return flag

    flag = command("ground", "Find a sentence's span and objects in a video.", overrides=True)
    flag("source", "a video or a folder of images", nargs="?", type=_path, metavar="VIDEO")
    flag("sentence", "[brackets] may mark objects", nargs="?", metavar="SENTENCE")
    flag("--json", "write the predictions (.jsonl for queries)", type=_path, metavar="FILE")
    flag("--video", "write an mp4 with the boxes and masks", type=_path, metavar="FILE")
    flag("--mot", "write MOTChallenge text, or a .zip of it for CVAT", type=_path, metavar="FILE")
    flag("--clip", "cut each span from the original, with sound", type=_path, metavar="FILE.mp4")
    _add_margin_flag(flag)
    _add_object_flags(flag)
    _add_export_flags(flag)
    flag("--whole-video", "give masks before and after the event too", action="store_true")
    flag("--davis", "write those masks as indexed PNGs", type=_path, metavar="FOLDER")
    for kind, form in prompts.FORMS.items():
        options = {
            "dest": "prompts",
            "action": "append",
            "type": functools.partial(prompts.parse, kind),
        }
        flag(
            f"--{kind}",
            f"follow the object at this {kind}; repeat it for each",
            metavar=form,
            **options,
        )
    flag("--start", "where to start: seconds, M:SS or H:MM:SS", type=_seconds, metavar="TIME")
    flag("--end", "where to stop", type=_seconds, metavar="TIME")
    flag("--subject", "give only the subject's best tube, whatever its score", action="store_true")
    _add_threshold_flag(flag)
    flag("--annotations", "ground each record's caption, or each query", type=_path, metavar="FILE")
    flag("--videos", "the videos of --annotations", type=_path, metavar="FOLDER")
    flag("--image-fps", "an image folder's rate", type=_float(0.001, limits.FPS), default=25.0)
    _add_engine_flags(flag)

    flag = command("search", "Find the moments that fit a sentence in a folder of videos.")
    flag("folder", "the videos; subfolders are searched too", type=_path, metavar="FOLDER")
    flag("sentence", metavar="SENTENCE")
    flag("--top", "the number of moments", type=_integer(1, limits.HITS), default=10, metavar="N")
    flag("--json", "print JSON", action="store_true")
    flag("--tubes", "also ground each moment's objects, as --coco does", action="store_true")
    flag("--clip", "cut each moment from its video, with sound", type=_path, metavar="FOLDER")
    _add_margin_flag(flag)
    _add_export_flags(flag)
    flag("--index", "where to store the index; default: the cache", type=_path, metavar="FOLDER")
    _add_zero_shot_flags(flag, fps=1.0)
    _add_verifier_flag(flag)
    _add_threshold_flag(flag)
    _add_segmenter_flags(flag)

    flag = command("review", "List every event in a folder of videos, with clips and a page.")
    flag("folder", "the videos; subfolders are checked too", type=_path, metavar="FOLDER")
    flag("sentences", "what to look for", nargs="+", metavar="SENTENCE")
    flag("--out", "where to write the results", type=_path, required=True, metavar="DIR")
    flag("--thorough", "ground all the footage that has movement; slower", action="store_true")
    _add_margin_flag(flag)
    _add_threshold_flag(flag)
    flag("--index", "where to store the index; default: the cache", type=_path, metavar="FOLDER")
    _add_zero_shot_flags(flag, fps=1.0)
    _add_verifier_flag(flag)

    flag = command("app", "Serve a page that grounds sentences in uploaded videos.", overrides=True)
    flag("--host", "an address other than loopback requires a password", default="127.0.0.1")
    flag("--port", type=_integer(1, 65535), default=7860)
    flag("--folder", "add tabs that search and review this folder", type=_path, metavar="DIR")
    flag("--index", "where to store the index of --folder", type=_path, metavar="DIR")
    _add_engine_flags(flag)

    flag = command_with_config("train", "Train a model, or resume the run in the workdir.")
    flag("--workdir", "a folder or gs://...; default: runs/CONFIG_VARIANT")
    changes = "resume an unfinished run although its data or its code has changed"
    flag("--accept-changes", changes, action="store_true")
    fork = "go on from another run's checkpoint, with its step and its optimiser's state"
    flag("--fork", fork, metavar="RUN[/checkpoints/STEP]")
    overfit = "train and validate on one batch, without augmentation"
    flag("--overfit", overfit, action="store_true")
    profile = "trace five steps, from STEP or else after the first ten"
    flag("--profile", profile, nargs="?", const=0, type=_integer(1, 10**9), metavar="STEP")
    flag("--wandb", _WANDB, metavar="[TEAM/]PROJECT")
    _add_host_flags(flag)

    flag = command("eval", "Score a run; write predictions and a report.", overrides=True)
    flag("--workdir", required=True)
    flag("--checkpoint", _CHECKPOINT, default="best")
    flag("--split", default="test")
    flag("--long-videos", f"{_LONG_VIDEOS}; default: windows", choices=("thin", "windows"))
    flag("--with-trained-videos", "also score videos seen in training", action="store_true")
    published = "follow the authors' test procedure, in which the labels choose the tubes"
    flag("--as-published", published, action="store_true")
    control = "a control: give each video another's sentence, and write to eval_swapped/"
    flag("--swap-sentences", control, action="store_true")
    _add_trust_flag(flag)
    _add_host_flags(flag)

    flag = command("inspect", "Write a page of what a model does with one record.", overrides=True)
    flag("--workdir", "a run or an export", required=True)
    flag("--key", "the record's key, which is usually its video's name", required=True)
    flag("--split", "default: the split that has the record")
    flag("--checkpoint", _CHECKPOINT, default="best")
    flag("--out", "default: inspect/KEY.html in the workdir", type=_path, metavar="FILE")
    _add_trust_flag(flag)

    flag = command("replay", "Run a training step that was not finite again.", overrides=True)
    flag("--workdir", required=True)
    flag("--step", "default: the latest that was saved", type=_integer(1, 10**9))
    flag("--config", "use this config and its code as they are now, to try a fix")
    _add_trust_flag(flag)

    flag = command("report", "Rebuild a run's report, or show its curves so far.", overrides=True)
    flag("--workdir", required=True)
    repeatable = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY"}
    flag("--show", "videos to embed, besides the four best and the four worst", **repeatable)
    flag("--swap-sentences", "rebuild the report in eval_swapped/", action="store_true")
    flag("--as-published", "rebuild the report in eval_published/", action="store_true")
    _add_trust_flag(flag)

    flag = command("compare", "Compare runs with the first one, with confidence intervals.")
    flag("runs", "workdirs, their eval_swapped/, or prediction files", nargs="+", metavar="RUN")
    flag("--annotations", "score the predictions against these", type=_path, metavar="FILE")
    flag("--protocol", choices=("strict", "official"), default="strict")
    flag("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    flag("--changed", "most changed videos", type=_integer(0, 10_000), default=5, metavar="N")

    flag = command("export", "Write a run's weights and config as a small folder.", overrides=True)
    flag("--workdir", "the run to export")
    flag("--config", "instead of a run, a config whose pretrained file has all the weights")
    flag("folder", "a new folder, which may be on gs://")
    flag("--checkpoint", _CHECKPOINT, default="best")
    _add_trust_flag(flag)

    flag = command_with_config(
        "sweep", "Train over lists of overrides and seeds; write a table and a plot."
    )
    flag("--workdir", "the folder in which each run gets its workdir", required=True)
    list_flag = functools.partial(flag, nargs="+", action="append", default=[])
    list_flag(
        "--vary", "try each value; several give every combination", metavar=("FIELD", "VALUE")
    )
    list_flag("--case", "try these overrides together", metavar=("NAME", "FIELD=VALUE"))
    flag("--seeds", "default: the config's", nargs="+", type=_integer(0, 2**31 - 1))
    flag("--points", "validations in each run", type=_integer(1, 1000), default=5)
    flag("--wandb", _WANDB, metavar="[TEAM/]PROJECT")
    _add_host_flags(flag)

    flag = command_with_config(
        "scaling", "Find the critical batch size, and each batch's best rate."
    )
    flag("--workdir", "the folder of the runs and the page; default: runs/CONFIG_VARIANT_scaling")
    numbers = functools.partial(flag, nargs="+", type=_integer(1, 65536), metavar="N")
    numbers("--batches", "default: the config's batch size, times 1, 2, 4, 8 and 16")
    target = "the validation score in train.best_by; default: 0.9 of what the config's run reaches"
    flag("--target", target, type=_float(-1e9, 1e9), metavar="SCORE")
    budget = "the most examples that a run sees; default: four times as many as the config's run"
    flag("--budget", budget, type=_integer(1, 10**9), metavar="N")
    flag("--rates", "the most rates for each batch", type=_integer(1, 100), default=6, metavar="N")
    flag("--rate-ratio", "between neighbouring rates", type=_float(1.1, 10), default=2.0)
    start = "the search starts at the rate times (batch / optimizer.base_batch_size) ** P"
    flag("--start-power", start, type=_float(0, 1), default=0.5, metavar="P")
    case = {"nargs": "+", "action": "append", "default": [], "metavar": ("NAME", "FIELD=VALUE")}
    flag("--case", "repeat the experiment with these overrides", **case)
    seeds = "tune the rate with the first, and repeat the best with the others"
    flag("--seeds", seeds, nargs="+", type=_integer(0, 2**31 - 1))
    flag("--points", "validations for each doubling of the steps", type=_integer(1, 100), default=4)
    numbers("--devices", "give advice for so many devices", default=[1, 8, 64])
    speed = "instead, time the training step on more and more devices, and predict it for 8 to 256"
    flag("--throughput", speed, action="store_true")
    link = "between two chips, in the prediction of --throughput"
    flag("--bandwidth", link, type=_float(0.001, 1e6), default=25.0, metavar="GB/S")
    flag("--wandb", _WANDB, metavar="[TEAM/]PROJECT")
    _add_host_flags(flag)

    flag = command("reproduce", "Train and score each row of a paper's table.", overrides=True)
    flag("table", "omnistvg-3 to omnistvg-8, or rgtr-1 to rgtr-10")
    flag("--variant", "of each row's config, such as small; default: the paper's", default="")
    flag(
        "--demo",
        "use tiny models and generated data",
        action="store_const",
        const="demo",
        dest="variant",
    )
    flag("--rows", "default: all", nargs="+", default=[], metavar="ROW")
    flag("--seeds", nargs="+", type=_integer(0, 2**31 - 1), default=[0])
    flag("--workdir", "the folder in which each run gets its workdir", default="runs/reproduce")
    flag("--format", choices=("text", "markdown", "latex"), default="text")
    _add_host_flags(flag)

    flag = command_with_config(
        "plan", "Compile the training step for TPUs or a GPU; see whether it fits."
    )
    flag("--tpu", "v5e:2x4, v4:2x4x4, ...", metavar="KIND:SHAPE")
    flag("--gpu", "h100, a100, l4 or t4", metavar="CARD")
    flag("--frames", "default: data.max_frames", type=_integer(1, 4096))
    flag("--dump", "write the GPU's gradient program as text", type=_path, metavar="FILE")
    flag("--json", "print JSON", action="store_true")

    flag = command("doctor", "Check this machine's software, gradients and speed.", overrides=True)
    flag("--quick", "only the versions, the devices and the gradients", action="store_true")
    flag("--json", "write the results to this file", type=_path, metavar="FILE")
    flag("--config", "check this config's gradients; default: those of two small models")
    flag("--frames", "the video length in the gradient check", type=_integer(2, 4096), default=4)
    _add_host_flags(flag)

    flag = command("check", "List every problem of a data set, with its fix.", overrides=True)
    flag("folder", type=_path)
    flag("--config", "the config that will read the data; default: detected from the layout")
    flag("--no-decode", "only check that the video files exist", action="store_true")
    flag("--sheet", "draw a contact sheet", type=_path, metavar="FILE.png")
    flag("--json", "print JSON", action="store_true")

    flag = command("convert", "Turn MOTChallenge tracks and sentences into BOSTVG's layout.")
    flag("sentences", "a CSV with the columns video and sentence", type=_path)
    flag("folder", "where to write annos/ and videos/", type=_path)
    flag("--videos", type=_path, required=True, metavar="FOLDER")
    flag("--tracks", type=_path, required=True, metavar="FOLDER")

    flag = command_with_config("prepare", "Decode the videos ahead of training.")
    flag("--split", "default: every split of the source")
    flag("--long-videos", "the value that `eval` will be given", choices=("thin", "windows"))

    flag = command_with_config("bench", "Measure speed and memory, on random data and weights.")
    flag("--frames", type=_integer(1, 4096), default=64)
    flag("--batch", "videos on each device", type=_integer(1, 4096), default=1)
    flag("--repeats", type=_integer(1, 10_000), default=5)
    flag("--parts", "time each part of the training step", action="store_true")
    flag("--trace", "write a profiler trace", type=_path, metavar="DIR")
    flag("--pipeline", "time the data loader on the config's data instead", action="store_true")
    flag("--json", "print JSON", action="store_true")

    flag = command("features", "Extract CLIP features from a folder of videos, for RGTR.")
    flag("videos", "a folder of videos", type=_path)
    flag("output", "where to write a .npz file for each video", type=_path)
    flag("--model", "a Hugging Face name or a folder", default="openai/clip-vit-base-patch32")
    flag("--clip-seconds", "the duration of each feature", type=_float(0.01, 3600), default=1.0)

    flag = command("refit", "Fit the zero-shot engine's weights to sentences of one object each.")
    flag("annotations", "in BOSTVG's format", type=_path)
    flag("--videos", type=_path, required=True, metavar="FOLDER")
    flag("--json", "where to write the weights", type=_path, required=True, metavar="FILE")
    _add_zero_shot_flags(flag)

    flag = command("score", "Score predictions against annotations.")
    flag("annotations", type=_path)
    flag("predictions", ".json for tubes, .jsonl for moments, a folder for masks", type=_path)
    flag("--protocol", choices=("strict", "official"), default="strict")
    flag("--json", "print JSON, with each video's scores", action="store_true")

    flag = command("generate", "Write demo videos of moving shapes in BOSTVG's layout.")
    flag("folder", type=_path)
    flag("--videos", "videos in each split", type=_integer(1, 100_000), default=100)
    flag("--test-videos", "another number for the test split", type=_integer(1, 100_000))
    flag(
        "--set",
        "twice repeats the event; hard has look-alikes, and events that only motion tells apart",
        choices=("plain", "twice", "hard"),
        default="plain",
    )
    flag("--seed", type=_integer(0, 2**32 - 1), default=0)
    return parser
