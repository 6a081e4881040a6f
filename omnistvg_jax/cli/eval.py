"""`omnistvg eval`."""

import argparse
import contextlib
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import outputs, settings, storage, tasks
from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines import sources
from omnistvg_jax.splits import Split
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.training import hosts, logs, runtime, state
from omnistvg_jax.training.checkpoints import Checkpoints
from omnistvg_jax.training.devices import Devices
from omnistvg_jax.training.evaluator import Evaluator
from omnistvg_jax.training.workdir import Workdir

FORMAT_VERSION = 1


def run(args: argparse.Namespace) -> None:
    runtime.start(args)
    with hosts.together():
        workdir = Workdir.open(args.workdir)
        config = settings.override(workdir.read_config(), args.overrides)
    evaluate(
        workdir,
        config,
        args.split,
        checkpoint=args.checkpoint,
        as_published=args.as_published,
        swap=args.swap_sentences,
    )


def measure(
    workdir: Workdir,
    config: ConfigDict,
    split_name: str,
    *,
    checkpoint: str = "best",
    as_published: bool = False,
    swap: bool = False,
) -> tuple[Task, Split, int, Evaluation]:
    """Scores a checkpoint and writes nothing. The number is the checkpoint's step."""
    with hosts.together():
        task = tasks.for_config(config)(config, workdir.read_assets())
        if not workdir.is_export():
            Checkpoints(workdir.checkpoints).choose(checkpoint)  # Before any video is decoded.
        data = task.published_data(config.data) if as_published else config.data
        split = sources.open_split(data, split_name)
    devices = Devices()
    shapes = devices.abstract(state.shapes(task, config))
    step, params = workdir.read_weights(checkpoint, *shapes, ema=config.inference.use_ema)
    evaluator = Evaluator(task, config.inference.videos_per_device, devices)
    job = config.to_dict()
    return (
        task,
        split,
        step,
        evaluator(params, split, as_published=as_published, swap=swap, job=job),
    )


def evaluate(
    workdir: Workdir,
    config: ConfigDict,
    split_name: str,
    *,
    checkpoint: str = "best",
    as_published: bool = False,
    swap: bool = False,
) -> None:
    task, split, step, evaluation = measure(
        workdir, config, split_name, checkpoint=checkpoint, as_published=as_published, swap=swap
    )
    if not hosts.is_first():
        return
    kind = "moving average (EMA) of the weights" if config.inference.use_ema else "raw weights"
    notes = [f"{len(evaluation.annotations)} {split.name} records; the {kind} at step {step}."]
    if split.skipped:
        fate = "are left out" if as_published else "score zero"
        notes.append(f"{len(split.skipped)} unusable records {fate}.")
    if as_published:
        notes.append("As published: the labels chose which tubes to keep.")
    if swap:
        notes.append("Control: each video was given another video's sentence.")
    folder = workdir.path / ("eval_swapped" if swap else "eval")
    about = {
        "format_version": FORMAT_VERSION,
        "annotations": str(split.source),
        "split": split.name,
        "step": step,
        "weights": "ema" if config.inference.use_ema else "params",
        "used_labels": as_published,
        "swapped_sentences": swap,
        "skipped": split.skipped,
    }
    if any(folder.glob("[!.]*")) and not _holds(folder, about):
        outputs.keep(folder)
    outputs.write(folder / "metrics.json", storage.to_json(about | evaluation.scores))
    print(*notes, "", evaluation.table, "", sep="\n")
    task.write_results(folder, evaluation, split, notes, logs.read_history(workdir.path))
    print(f"Report: {folder / 'report.html'}")


def _holds(folder: storage.Path, about: dict[str, Any]) -> bool:
    """Tells whether the folder has an evaluation of the same weights on the same data."""
    with contextlib.suppress(UserError, FileNotFoundError):
        earlier = storage.read_object(folder / "metrics.json")
        return all(earlier.get(name) == value for name, value in about.items())
    return False
