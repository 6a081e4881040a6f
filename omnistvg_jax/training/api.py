"""The public functions `train`, `evaluate` and `batches`."""

import os
import signal
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import settings, tasks
from omnistvg_jax.core import storage, user_code
from omnistvg_jax.core.arrays import Batch
from omnistvg_jax.core.errors import TerminatedError
from omnistvg_jax.core.typed import validate
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.inference.grounder import logging_unchanged
from omnistvg_jax.models import registry
from omnistvg_jax.pipelines import sources
from omnistvg_jax.report.history import read_history
from omnistvg_jax.training import evaluation, run
from omnistvg_jax.training.loader import Loader


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    wandb: str | None = None,
    accept_changes: bool = False,
    fork: str | os.PathLike[str] | None = None,
    overfit: bool = False,
    profile: int | None = None,
) -> dict[str, Any]:
    """Trains or resumes a run, as `omnistvg train` does. Bad input raises a `ValueError`.

    Returns:
        The last line of `metrics.jsonl` and, with `train.then_evaluate`, the "test/" scores.
    """
    config, folder = settings.finalize(config), Workdir(storage.to_path(os.fspath(workdir)))
    user_code.forget_edited(config.get("code", {}))
    with logging_unchanged():
        try:
            options = wandb, accept_changes, (), os.fspath(fork) if fork else None, overfit, profile
            task = run.train(config, folder, run.TrainOptions(*options))
        except TerminatedError as error:
            if error.number == signal.SIGINT:
                raise KeyboardInterrupt(str(error)) from None
            raise
        test = evaluation.after_training(folder, task, config)
    scores = {f"test/{name}": x for name, x in test.headline.items()} if test else {}
    return [{}, *read_history(folder.path)][-1] | scores


def evaluate(
    workdir: str | os.PathLike[str],
    config: ConfigDict | None = None,
    *,
    split: str = "test",
    checkpoint: str | int = "best",
    swap_sentences: bool = False,
    long_videos: str = "windows",
    with_trained_videos: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Does what `omnistvg eval` does, and returns what it writes to `metrics.json`.

    Args:
        config: replaces the stored config. Code that it names runs without `trust_code`.
    """
    validate("long_videos", long_videos, Literal["thin", "windows"])
    with logging_unchanged():
        folder = Workdir.open(os.fspath(workdir))
        folder.stored_config()  # Raises a clear error if the folder holds no run.
        if config:
            config = folder.with_stored_code(settings.finalize(config))
        else:
            config = folder.read_config(trust_code=trust_code)
        task = tasks.for_config(config, folder.read_assets())
        options = split, str(checkpoint), swap_sentences, long_videos, with_trained_videos
        stored, given = (settings.flatten(own) for own in (folder.stored_config(), config))
        changed = {
            n: str(x) for n, x in given.items() if n.startswith("data.") and stored.get(n, x) != x
        }
        return evaluation.EvaluationJob(folder, task, *options, overrides=changed).run().metrics


def batches(config: ConfigDict, split: str = "train") -> Iterator[Batch]:
    """Yields one epoch of a split as training would see it: shuffled, augmented and in NumPy."""
    with logging_unchanged():
        registry.check_fields(config := settings.finalize(config))
        task = tasks.for_config(config)
        data = sources.open_split(task.data(), "train")
        task = task.fitted(data)
        data = data if split == "train" else sources.open_split(task.data(), split)
    size = task.config.train.batch_size
    steps = -(-len(data.summaries) // size)
    yield from Loader(task, data).batches(0, steps, np.arange(size, dtype=np.int32)[None])
