"""`omnistvg train`."""

import argparse
import pathlib

from omnistvg_jax import settings, tasks
from omnistvg_jax.cli.eval import evaluate
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.loader import Loader
from omnistvg_jax.training import runtime
from omnistvg_jax.training.trainer import Trainer
from omnistvg_jax.training.workdir import Workdir


def run(args: argparse.Namespace) -> None:
    runtime.keep_compilations()
    runtime.reuse_memory()
    config = settings.override(settings.load(args.config), args.overrides)
    task_type = tasks.for_config(config)
    # Whatever can be refused is refused before the videos are decoded.
    builder = sources.builder_type(config.data)
    builder.locate(config.data, "train")
    for name in ("source", "prepared_dir"):
        if config.data[name]:  # So that eval.py finds them from any directory.
            config.data[name] = str(pathlib.Path(config.data[name]).expanduser().resolve())
    workdir = Workdir(args.workdir or _default_workdir(args.config))
    if continuing := workdir.has_checkpoint():
        workdir.check_continues(config)
    else:
        task_type.locate_weights(config)

    splits = sources.open_training(config.data)
    train, val = splits["train"], splits.get("val")
    assets = workdir.read_assets() if continuing else task_type.fit_assets(config, train)
    task = task_type(config, assets)
    loader = Loader(task, train, config)
    if val:
        task.token_length(val.summaries)
    workdir.write(config, assets)
    Trainer(task, config, workdir, len(train.summaries), val).run(loader.batches)

    if config.train.then_evaluate and "test" in builder.split_names(config.data):
        evaluate(workdir, config, "test")
    else:
        print(f"Done. To score it: omnistvg eval --workdir={workdir.path}")


def _default_workdir(reference: str) -> pathlib.Path:
    location, _, variant = reference.partition(":")
    return pathlib.Path("runs", "_".join(filter(None, [pathlib.Path(location).stem, variant])))
