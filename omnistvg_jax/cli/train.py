"""`omnistvg train`."""

import argparse
import contextlib
import pathlib
from collections.abc import Callable, Collection

from ml_collections import ConfigDict

from omnistvg_jax import config_history, settings, storage, tasks
from omnistvg_jax.cli.eval import evaluate
from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.loader import Loader
from omnistvg_jax.splits import Split
from omnistvg_jax.tasks.base import Assets
from omnistvg_jax.training import hosts, lease, runtime
from omnistvg_jax.training.checkpoints import Checkpoints
from omnistvg_jax.training.devices import Devices
from omnistvg_jax.training.trainer import Trainer
from omnistvg_jax.training.workdir import Workdir, origin


def run(args: argparse.Namespace) -> None:
    runtime.start(args)
    config = settings.override(settings.load(args.config), args.overrides)
    with hosts.together():
        workdir = Workdir(storage.to_path(args.workdir or _default_workdir(args.config)))
    train(config, workdir, args.overrides)
    if config.train.then_evaluate and "test" in sources.split_names(config.data):
        evaluate(workdir, config, "test")
    elif hosts.is_first():
        print(f"Done. To score it: omnistvg eval --workdir={workdir.path}")


def train(config: ConfigDict, workdir: Workdir, typed: Collection[str]) -> None:
    """`typed` names the fields that the command sets; the others may follow an earlier run."""
    with contextlib.ExitStack() as stack:
        with hosts.together():
            _check(config, workdir)
            check_owner = (
                stack.enter_context(lease.hold(workdir.path)) if hosts.is_first() else None
            )
        _train(config, workdir, typed, check_owner or (lambda: None))


def _check(config: ConfigDict, workdir: Workdir) -> None:
    """Whatever can be refused is refused before the videos are decoded."""
    tasks.for_config(config)
    Devices(fsdp=config.parallel.fsdp)
    sources.check_present(config.data, "train")
    if workdir.is_export():
        raise UserError(f"{workdir.path} is an exported model; pass it as --config.init_from.")


def _train(
    config: ConfigDict, workdir: Workdir, typed: Collection[str], check_owner: Callable[[], None]
) -> None:
    with hosts.together():
        task_type = tasks.for_config(config)
        for name in ("source", "features", "prepared_dir"):
            if config.data.get(name):  # So that eval.py finds them from any directory.
                config.data[name] = str(storage.absolute(storage.to_path(config.data[name])))
        inherited = None
        if continuing := workdir.has_checkpoint():
            config_history.follow(config, workdir.read_config(), typed)
            workdir.check_continues(config)
        elif config.init_from:
            earlier, _ = origin(config.init_from)
            inherited = earlier.read_assets()
            config_history.follow(config, earlier.read_config(), typed)
        else:
            task_type.locate_weights(config)

        splits = sources.open_training(config.data)
        data, val = splits["train"], splits.get("val")
        assets = (
            workdir.read_assets() if continuing else task_type.fit_assets(config, data, inherited)
        )
        task = task_type(config, assets)
        loader = Loader(task, data, config)
        if val:
            task.token_length(val.summaries)
    _write_for_all(workdir, config, assets, data)
    Trainer(task, config, workdir, loader, val).run(check_owner)


def _write_for_all(workdir: Workdir, config: ConfigDict, assets: Assets, data: Split) -> None:
    """Hosts that disagree, or see different folders, would hang or spoil the checkpoints."""
    fields = settings.flatten(config)
    hosts.check_same(
        {name: value for name, value in fields.items() if name != "data.prepared_dir"},
        "The hosts have different configs. Run the same command on each.",
    )
    hosts.check_same(data.digest(), "The hosts have different data. Run `omnistvg prepare` again.")
    with hosts.together():
        if hosts.is_first():
            workdir.write(config, assets)
    hosts.check_same(
        ((workdir.path / "config.json").exists(), Checkpoints(workdir.checkpoints).steps()),
        f"Not every host sees the same {workdir.path}. Use a shared disk or gs://.",
    )


def _default_workdir(reference: str) -> str:
    location, _, variant = reference.partition(":")
    return "runs/" + "_".join(filter(None, [pathlib.Path(location).stem, variant]))
