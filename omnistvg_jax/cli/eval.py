"""`omnistvg eval`."""

import argparse
import contextlib
import functools

from ml_collections import ConfigDict

from omnistvg_jax import settings, storage, tasks
from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines import sources
from omnistvg_jax.training import logs, runtime, state
from omnistvg_jax.training.checkpoints import Checkpoints
from omnistvg_jax.training.parallel import Devices
from omnistvg_jax.training.predictor import Predictor
from omnistvg_jax.training.workdir import Workdir

FORMAT_VERSION = 1


def run(args: argparse.Namespace) -> None:
    runtime.keep_compilations()
    runtime.reuse_memory()
    workdir = Workdir(args.workdir)
    config = settings.override(workdir.read_config(), args.overrides)
    evaluate(workdir, config, args.split, as_published=args.as_published, swap=args.swap_sentences)


def evaluate(
    workdir: Workdir,
    config: ConfigDict,
    split_name: str,
    *,
    as_published: bool = False,
    swap: bool = False,
) -> None:
    task = tasks.for_config(config)(config, workdir.read_assets())
    if not workdir.has_checkpoint():
        raise UserError(f"{workdir.path} has no checkpoint yet; let training run for longer.")
    data = task.published_data(config.data) if as_published else config.data
    split = sources.open_split(data, split_name)

    devices, weights = Devices(), "ema" if config.inference.use_ema else "params"
    trained, frozen = state.shapes(task, config)
    with contextlib.closing(Checkpoints(workdir.checkpoints, read_only=True)) as checkpoints:
        step = checkpoints.latest_step()
        assert step is not None
        items = checkpoints.restore(step, devices.replicated, frozen=frozen, **{weights: trained})
    predictor = Predictor(task, devices, config.inference.videos_per_device)
    forward = functools.partial(predictor, items[weights] | items["frozen"])
    evaluation = task.evaluate(split, forward, as_published=as_published, swap=swap)

    kind = "moving average (EMA) of the weights" if config.inference.use_ema else "raw weights"
    notes = [f"{len(evaluation.annotations)} {split.name} videos; the {kind} at step {step}."]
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
        "annotations": str(split.annotation_path),
        "split": split.name,
        "step": step,
        "weights": weights,
        "used_labels": as_published,
        "swapped_sentences": swap,
        "skipped": split.skipped,
    }
    storage.write_json(folder / "metrics.json", about | evaluation.scores)
    print(*notes, "", evaluation.table, "", sep="\n")
    task.write_results(folder, evaluation, split, notes, logs.read_history(workdir.path))
    print(f"Report: {folder / 'report.html'}")
