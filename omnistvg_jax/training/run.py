"""Starts or resumes a run: checks the config, opens the data, and hands over to the `Trainer`."""

import contextlib
import dataclasses
import logging
import shlex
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
    wandb: str | None = None  # The Weights & Biases project.
    accept_changes: bool = False  # Lets an unfinished run resume with changed data or code.
    argv: Sequence[str] = ()  # The command line to record, if it is not `sys.argv`.


def train(config: ConfigDict, workdir: Workdir, options: TrainOptions) -> Task:
    """Trains to the last step, and returns the task with the model fitted to its data."""
    with log_file.capture() as log, contextlib.ExitStack() as stack:
        with hosts.synchronized():
            _check_config(config, workdir)
            if options.wandb and hosts.is_first():
                wandb_log.check(options.wandb)
            is_writer = disks.is_writer(workdir.path)
            check_lock = stack.enter_context(workdir_lock.hold(workdir.path)) if is_writer else None
        with hosts.synchronized():
            trainer = _build_trainer(config, workdir, options, is_writer)
        if is_writer:
            log.start_writing(workdir.path)
        trainer.run(check_lock or (lambda: None), options.wandb)
        return trainer.task


def _check_config(config: ConfigDict, workdir: Workdir) -> None:
    """Refuses bad input before any video is downloaded or decoded."""
    recipe = tasks.for_config(config).config
    Devices(fsdp=recipe.parallel.fsdp)  # Checks that the devices can be sharded that way.
    local_fields = [f"data.{name}" for name in PATH_FIELDS]
    shared = {name: x for name, x in settings.flatten(config).items() if name not in local_fields}
    hosts.check_same(shared, "The hosts have different configs. Run the same command on each.")
    if not any(hosts.gather(workdir.has_checkpoint())):
        registry.check_fields(config)
    sources.check_present(recipe.data, "train")
    if workdir.is_export():
        raise UserError(f"{workdir.path} is an exported model; pass it as --config.init_from.")


def _build_trainer(
    config: ConfigDict, workdir: Workdir, options: TrainOptions, is_writer: bool
) -> Trainer:
    source = _resolve_config(config, workdir)
    task = tasks.for_config(config, source.read_assets() if source else None)
    if not (resuming := source is workdir):
        state.check_parts(task.model)
    if not source:
        _download_pretrained(task.model)
    if any(hosts.gather(bool(source and not source.record()))):
        sources.open_train_before_holdout(task.data())  # Prepares it for `read_record`.
    previous = hosts.gather(provenance.read_record(source) if source else None)[0]
    splits = _open_splits(task, previous, resuming)
    data, val = splits["train"], splits.get("val")
    hosts.check_same(data.digest(), "The hosts have different data. Run `omnistvg prepare` again.")
    if not resuming:
        task = task.fitted(data, inherit=bool(source))
    loader = Loader(task, data)
    if val:
        task.model.max_tokens(val)  # Refuses sentences that the model cannot take.
    record, code = provenance.new_record(splits, previous), task.config.code
    steps = task.config.train.count_steps(len(data.summaries))
    step = max(Checkpoints(workdir.checkpoints).steps(), default=0)
    stored = previous if resuming else None
    changed = provenance.describe_changes(stored, record, code) if stored else ""
    if changed and (step >= steps or not options.accept_changes):
        hint = " To resume with the change, pass --accept-changes." if step < steps else ""
        raise UserError(
            f"Since {workdir.path} was trained, there is a change in {changed}. That run is left "
            f"as it is. Choose another --workdir for a new one; --config.init_from={workdir.path} "
            f"starts it from these weights.{hint}"
        )
    if step > steps:
        raise UserError(
            f"{workdir.path} has trained for {step} steps, more than the {steps} asked for. "
            "Choose another --workdir for a shorter run."
        )
    with hosts.synchronized():
        if is_writer and step < steps:
            command = shlex.join(options.argv or sys.argv)
            start = {"step": step, "steps": steps, "command": command, "changed": changed}
            stored = provenance.save_start(workdir, record, stored, code, start)
            workdir.write(config, task.model.assets.nonempty_fields())
    changed_at = max(hosts.gather(stored.changed_at if stored else -1))
    return Trainer(task, workdir, loader, val, settings.auto_fields(config), changed_at)


def _resolve_config(config: ConfigDict, workdir: Workdir) -> Workdir | None:
    """Completes the config in place, and returns the run whose weights training starts from."""

    def check_resumable() -> None:
        migrations.keep_stored_defaults(config, stored := workdir.stored_config())
        if config.optimizer.frozen != stored.optimizer.frozen:
            _unfreeze_random_backbones(config)
        workdir.check_continues(config)

    for name in PATH_FIELDS:
        if config.data.get(name):  # Absolute paths let eval.py run from any directory.
            config.data[name] = str(storage.absolute(storage.to_path(config.data[name])))
    if workdir.has_checkpoint():  # A run that will be refused is not copied to the other hosts.
        check_resumable()
    workdir.copy_between_hosts()
    if workdir.has_checkpoint():
        check_resumable()
        return workdir
    _unfreeze_random_backbones(config)
    return parse_init_from(config.init_from)[0] if config.init_from else None


def _unfreeze_random_backbones(config: ConfigDict) -> None:
    if not config.init_from and (patterns := tasks.for_config(config).model.patterns_to_unfreeze()):
        _log.info("Not freezing %s, which would start from random weights.", ", ".join(patterns))
        config.optimizer.frozen = tuple(p for p in config.optimizer.frozen if p not in patterns)


def _open_splits(task: Task, previous: RunRecord | None, resuming: bool) -> dict[str, Split]:
    """Returns "train" and any "val", which leaves out the videos that are or were trained on."""
    splits = sources.open_train_and_val(task.data(), provenance.seen_videos(previous))
    # A run from before run.json keeps the validation records that chose its best checkpoint.
    is_older_run = resuming and previous and not previous.starts
    if "val" not in splits or is_older_run or task.shares_videos:
        return splits
    trained = holdout.VideoSet(provenance.new_record(splits, previous).trained)
    seen = dataclasses.replace(provenance.seen_videos(previous), trained=trained)
    val, dropped = holdout.drop_trained_videos(splits["val"], seen, keep_validated=resuming)
    holdout.check_not_empty(val, "train with no validation split")
    if dropped:
        message = "Validation leaves out %d records of training videos, the first %r."
        _log.warning(message, len(dropped), dropped[0])
    return splits | {"val": val}


def _download_pretrained(model: Model) -> None:
    """Only the first host downloads the pretrained weights. The others copy them from it."""
    cache = storage.cache_dir("weights")
    with hosts.synchronized():
        paths = model.locate_weights().values() if hosts.is_first() else ()
    if names := hosts.gather([path.name for path in paths if path.parent == cache])[0]:
        disks.copy_missing_files({name: cache / name for name in names}, disks.is_writer(cache))
    model.locate_weights()
