"""Starts or continues the run in a workdir."""

import contextlib
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import settings, tasks
from omnistvg_jax.core import config_history, hosts, storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import FOLDERS
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir, origin
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import lease, tracking
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.trainer import Trainer


def train(
    config: ConfigDict, workdir: Workdir, typed: Collection[str], wandb: str | None = None
) -> Task:
    """`typed` names the fields that the command sets; the others may follow an earlier run."""
    first = hosts.is_first()
    with contextlib.ExitStack() as stack:
        with hosts.together():
            _check(config, workdir)
            if wandb and first:
                tracking.check(wandb)
            check_owner = stack.enter_context(lease.hold(workdir.path)) if first else None
        trainer, task = _prepare(config, workdir, typed)
        trainer.run(check_owner or (lambda: None), wandb)
        return task


def _check(config: ConfigDict, workdir: Workdir) -> None:
    """Whatever can be refused is refused before the videos are decoded."""
    recipe = tasks.for_config(config).config
    Devices(fsdp=recipe.parallel.fsdp)
    sources.check_present(recipe.data, "train")
    if workdir.is_export():
        raise UserError(f"{workdir.path} is an exported model; pass it as --config.init_from.")


def _prepare(config: ConfigDict, workdir: Workdir, typed: Collection[str]) -> tuple[Trainer, Task]:
    with hosts.together():
        for name in FOLDERS:
            if config.data.get(name):  # So that eval.py finds them from any directory.
                config.data[name] = str(storage.absolute(storage.to_path(config.data[name])))
        earlier = workdir if (continuing := workdir.has_checkpoint()) else None
        if config.init_from and not continuing:
            earlier, _ = origin(config.init_from)
        if earlier:
            config_history.follow(config, earlier.stored_config(), typed)
        if continuing:
            workdir.check_continues(config)
        task = tasks.for_config(config, earlier.read_assets() if earlier else None)
        if not earlier:
            task.model.locate_weights()
        splits = sources.open_training(task.data())
        data, val = splits["train"], splits.get("val")
        if not continuing:
            task = task.fitted(data, inherit=bool(earlier))
        loader = Loader(task, data)
        if val:
            task.model.accept(val)
    _write_for_all(workdir, config, task.model.stored_assets(), data)
    return Trainer(task, workdir, loader, val), task


def _write_for_all(
    workdir: Workdir, config: ConfigDict, assets: dict[str, Any], data: Split
) -> None:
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
