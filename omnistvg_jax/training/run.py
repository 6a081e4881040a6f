"""Starts or continues the run in a workdir."""

import contextlib
from collections.abc import Collection

from ml_collections import ConfigDict

from omnistvg_jax import settings, tasks
from omnistvg_jax.core import config_history, disks, hosts, storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import FOLDERS
from omnistvg_jax.formats.workdir import Workdir, origin
from omnistvg_jax.models.base import Model
from omnistvg_jax.pipelines import sources
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import lease, tracking
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.trainer import Trainer


def train(
    config: ConfigDict, workdir: Workdir, typed: Collection[str], wandb: str | None = None
) -> Task:
    """`typed` names the fields that the command sets; the others may follow an earlier run."""
    with contextlib.ExitStack() as stack:
        with hosts.together():
            _check(config, workdir)
            if wandb and hosts.is_first():
                tracking.check(wandb)
            writes = disks.is_keeper(workdir.path)
            check_owner = stack.enter_context(lease.hold(workdir.path)) if writes else None
        with hosts.together():
            trainer, task = _prepare(config, workdir, typed, writes)
        trainer.run(check_owner or (lambda: None), wandb)
        return task


def _check(config: ConfigDict, workdir: Workdir) -> None:
    """Whatever can be refused is refused before the videos are downloaded or decoded."""
    recipe = tasks.for_config(config).config
    Devices(fsdp=recipe.parallel.fsdp)
    local = [f"data.{name}" for name in FOLDERS]
    hosts.check_same(
        {name: value for name, value in settings.flatten(config).items() if name not in local},
        "The hosts have different configs. Run the same command on each.",
    )
    sources.check_present(recipe.data, "train")
    if workdir.is_export():
        raise UserError(f"{workdir.path} is an exported model; pass it as --config.init_from.")


def _prepare(
    config: ConfigDict, workdir: Workdir, typed: Collection[str], writes: bool
) -> tuple[Trainer, Task]:
    for name in FOLDERS:
        if config.data.get(name):  # So that eval.py finds them from any directory.
            config.data[name] = str(storage.absolute(storage.to_path(config.data[name])))
    had_checkpoint = workdir.has_checkpoint()
    if had_checkpoint:
        config_history.follow(config, workdir.stored_config(), typed)
        workdir.check_continues(config)
    workdir.copy_between_hosts()
    earlier = workdir if (continuing := workdir.has_checkpoint()) else None
    if config.init_from and not continuing:
        earlier, _ = origin(config.init_from)
    if earlier and not had_checkpoint:
        config_history.follow(config, earlier.stored_config(), typed)
    task = tasks.for_config(config, earlier.read_assets() if earlier else None)
    if not earlier:
        _share_weights(task.model)
    splits = sources.open_training(task.data())
    data, val = splits["train"], splits.get("val")
    hosts.check_same(data.digest(), "The hosts have different data. Run `omnistvg prepare` again.")
    if not continuing:
        task = task.fitted(data, inherit=bool(earlier))
    loader = Loader(task, data)
    if val:
        task.model.accept(val)
    with hosts.together():
        if writes:
            workdir.write(config, task.model.stored_assets())
    return Trainer(task, workdir, loader, val, settings.automatic(config)), task


def _share_weights(model: Model) -> None:
    """The first host alone downloads the published files, so that no server is asked by all."""
    cache = storage.cache("weights")
    with hosts.together():
        own = model.locate_weights().values() if hosts.is_first() else ()
    if names := hosts.gather([path.name for path in own if path.parent == cache])[0]:
        disks.fill({name: cache / name for name in names}, disks.is_keeper(cache))
    model.locate_weights()
