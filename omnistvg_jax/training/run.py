"""Starts or continues the run in a workdir."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Sequence

from ml_collections import ConfigDict

from omnistvg_jax import settings, tasks
from omnistvg_jax.core import disks, hosts, migrations, storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import PATH_FIELDS
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.run_record import RunRecord
from omnistvg_jax.formats.workdir import Workdir, parse_init_from
from omnistvg_jax.models import registry
from omnistvg_jax.models.base import Model
from omnistvg_jax.pipelines import holdout, sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import log_file, provenance, state, wandb_log, workdir_lock
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    wandb: str | None = None
    accept_changes: bool = False  # Whether an unfinished run goes on with other data or code.
    words: Sequence[str] = dataclasses.field(default_factory=lambda: sys.argv[:])


def train(config: ConfigDict, workdir: Workdir, command: TrainOptions) -> Task:
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(log_file.listening())
        with hosts.synchronized():
            _check(config, workdir)
            if command.wandb and hosts.is_first():
                wandb_log.check(command.wandb)
            writes = disks.is_writer(workdir.path)
            check_owner = stack.enter_context(workdir_lock.hold(workdir.path)) if writes else None
        with hosts.synchronized():
            trainer, task = _prepare(config, workdir, command, writes)
        if writes:
            log.begin(workdir.path)
        trainer.run(check_owner or (lambda: None), command.wandb)
        return task


def _check(config: ConfigDict, workdir: Workdir) -> None:
    """Whatever can be refused is refused before the videos are downloaded or decoded."""
    recipe = tasks.for_config(config).config
    Devices(fsdp=recipe.parallel.fsdp)
    local = [f"data.{name}" for name in PATH_FIELDS]
    hosts.check_same(
        {name: value for name, value in settings.flatten(config).items() if name not in local},
        "The hosts have different configs. Run the same command on each.",
    )
    if not any(hosts.gather(workdir.has_checkpoint())):
        registry.check_fields(config)
    sources.check_present(recipe.data, "train")
    if workdir.is_export():
        raise UserError(f"{workdir.path} is an exported model; pass it as --config.init_from.")


def _prepare(
    config: ConfigDict, workdir: Workdir, command: TrainOptions, writes: bool
) -> tuple[Trainer, Task]:
    earlier = _settle(config, workdir)
    task = tasks.for_config(config, earlier.read_assets() if earlier else None)
    if not (continuing := earlier is workdir):
        state.check_parts(task.model)
    if not earlier:
        _share_weights(task.model)
    if any(
        hosts.gather(bool(earlier and not earlier.record()))
    ):  # Its data is looked for among what is prepared.
        sources.open_train_before_holdout(task.data())
    then = hosts.gather(provenance.recall(earlier) if earlier else None)[0]
    splits = _open(task, then, continuing=continuing)
    data, val = splits["train"], splits.get("val")
    hosts.check_same(data.digest(), "The hosts have different data. Run `omnistvg prepare` again.")
    if not continuing:
        task = task.fitted(data, inherit=bool(earlier))
    loader = Loader(task, data)
    if val:
        task.model.max_tokens(val)
    record, code = provenance.of_data(splits, then), task.config.code
    steps = task.config.train.count_steps(len(data.summaries))
    reached = max(Checkpoints(workdir.checkpoints).steps(), default=0)
    then = then if continuing else None
    changed = provenance.changes(then, record, code) if then else ""
    if changed and (reached >= steps or not command.accept_changes):
        raise provenance.refuse(workdir, changed, finished=reached >= steps)
    if reached > steps:
        raise UserError(
            f"{workdir.path} has trained for {reached} steps, more than the {steps} asked for. "
            "Choose another --workdir for a shorter run."
        )
    with hosts.synchronized():
        if writes and reached < steps:
            start = provenance.Start(reached, steps, command.words, changed)
            then = provenance.write(workdir, record, then, code, start)
            workdir.write(config, task.model.assets.nonempty_fields())
    changed_at = max(hosts.gather(then.changed_at if then else -1))
    return Trainer(task, workdir, loader, val, settings.auto_fields(config), changed_at), task


def _settle(config: ConfigDict, workdir: Workdir) -> Workdir | None:
    """Completes the config in place. Returns the run whose weights training goes on from."""

    def resume() -> None:
        migrations.keep_stored_defaults(config, stored := workdir.stored_config())
        if config.optimizer.frozen != stored.optimizer.frozen:
            _thaw(config)
        workdir.check_continues(config)

    for name in PATH_FIELDS:
        if config.data.get(name):  # So that eval.py finds them from any directory.
            config.data[name] = str(storage.absolute(storage.to_path(config.data[name])))
    if had_checkpoint := workdir.has_checkpoint():
        resume()
    workdir.copy_between_hosts()
    if workdir.has_checkpoint():
        if not had_checkpoint:
            resume()
        return workdir
    if not config.init_from:
        _thaw(config)
        return None
    return parse_init_from(config.init_from)[0]


def _thaw(config: ConfigDict) -> None:
    """Trains what the defaults would freeze at random weights."""
    if config.init_from:
        return
    if patterns := tasks.for_config(config).model.frozen_at_random():
        _log.info("Not freezing %s, which would start from random weights.", ", ".join(patterns))
        config.optimizer.frozen = tuple(p for p in config.optimizer.frozen if p not in patterns)


def _open(task: Task, then: RunRecord | None, *, continuing: bool) -> dict[str, Split]:
    """Returns "train" and any "val", in which no video is one that the weights are trained on."""
    sides = provenance.sides(then)
    splits = sources.open_train_and_val(task.data(), sides)
    # A run of an earlier release goes on with the validation that has chosen its best checkpoint.
    is_old = continuing and then and not then.starts
    if "val" not in splits or is_old or task.shares_videos:
        return splits
    trained = [*holdout.video_identities(splits["train"]), *(then.trained if then else ())]
    sides = holdout.SeenVideos(holdout.VideoSet(trained), sides.validated)
    val, seen = holdout.drop_trained_videos(splits["val"], sides, keep_validated=continuing)
    holdout.check_not_empty(val, "train with no validation split")
    if seen:
        _log.warning(
            "Validation leaves out %d records of training videos, the first %r.", len(seen), seen[0]
        )
    return splits | {"val": val}


def _share_weights(model: Model) -> None:
    """The first host alone downloads the published files, so that no server is asked by all."""
    cache = storage.cache_dir("weights")
    with hosts.synchronized():
        own = model.locate_weights().values() if hosts.is_first() else ()
    if names := hosts.gather([path.name for path in own if path.parent == cache])[0]:
        disks.copy_missing_files({name: cache / name for name in names}, disks.is_writer(cache))
    model.locate_weights()
