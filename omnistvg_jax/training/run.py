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
from omnistvg_jax.core.arrays import matches
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import PATH_FIELDS
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.run_record import RunRecord
from omnistvg_jax.formats.workdir import Workdir, parse_init_from
from omnistvg_jax.models import registry
from omnistvg_jax.pipelines import holdout, sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import (
    initial_weights,
    log_file,
    provenance,
    state,
    wandb_log,
    workdir_lock,
)
from omnistvg_jax.training.forking import Fork, check_resumes_fork
from omnistvg_jax.training.goal import Goal
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.reuse import SharedPrograms
from omnistvg_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


class OtherRunError(UserError):
    """The workdir holds a run that this config, data or code cannot continue."""


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    wandb: str | None = None  # The Weights & Biases project.
    accept_changes: bool = False  # Lets an unfinished run resume with changed data or code.
    argv: Sequence[str] = ()  # The command line to record, if it is not `sys.argv`.
    fork: str | None = None  # The checkpoint of another run, from which a new workdir goes on.
    overfit: bool = False
    profile: int | None = None  # The first step to trace, or 0 for the default one.
    goal: Goal | None = None
    programs: SharedPrograms = dataclasses.field(default_factory=SharedPrograms)


def train(config: ConfigDict, workdir: Workdir, options: TrainOptions) -> Task:
    """Trains to the last step, and returns the task with the model fitted to its data."""
    if options.overfit:
        with config.unlocked():
            config.train.overfit = True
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
        trainer.run(check_lock or (lambda: None), options.wandb, options.profile)
        return trainer.task


def _check_config(config: ConfigDict, workdir: Workdir) -> None:
    """Refuses bad input before any video is downloaded or decoded."""
    recipe = tasks.for_config(config).config
    Optimizer.from_recipe(recipe, 1, 1)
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
    source, fork = _resolve_config(config, workdir, options.fork)
    task = tasks.for_config(config, source.read_assets() if source else None)
    if not (resuming := source is workdir):
        state.check_parts(task.model)
    if not source:
        initial_weights.download_pretrained(task.model)
    if any(hosts.gather(bool(source and not source.record()))):
        sources.open_train_before_holdout(task.data())  # Prepares it for `read_record`.
    previous = hosts.gather(provenance.read_record(source) if source else None)[0]
    continues = resuming or bool(fork)
    splits = _open_splits(task, previous, continues)
    data, val = splits["train"], splits.get("val")
    hosts.check_same(data.digest(), "The hosts have different data. Run `omnistvg prepare` again.")
    if not continues:
        task = task.fitted(data, inherit=bool(source))
    if task.config.train.overfit:
        task, data = task.without_augmentation(), _one_batch(data, task.config.train.batch_size)
        splits, val = {"train": data}, data
    loader = Loader(task, data)
    if val:
        task.model.max_tokens(val)  # Refuses sentences that the model cannot take.
    record, code = provenance.new_record(splits, previous), task.config.code
    steps = task.config.train.count_steps(len(data.summaries))
    step = fork.step if fork else max(Checkpoints(workdir.checkpoints).steps(), default=0)
    stored = previous if continues else None
    changed = provenance.describe_changes(stored, record, code) if stored else ""
    if fork:
        fields = fork.describe(fork.source.changed_fields(config, task.config.defaults()))
        changed = " and ".join(filter(None, [*fields, changed]))
    _check_steps(workdir, step, steps, changed, fork, options)
    with hosts.synchronized():
        if is_writer and step < steps:
            command = shlex.join(options.argv or sys.argv)
            start = {"step": step, "steps": steps, "command": command, "changed": changed}
            start |= {"fork": str(fork)} if fork else {}
            stored = provenance.save_start(workdir, record, stored, code, start)
            workdir.write(config, task.model.assets.nonempty_fields())
    changed_at = max(hosts.gather(stored.changed_at if stored else -1))
    others = settings.auto_fields(config), changed_at, options.programs, fork, options.goal
    return Trainer(task, workdir, loader, val, *others)


def _check_steps(
    workdir: Workdir, step: int, steps: int, changed: str, fork: Fork | None, options: TrainOptions
) -> None:
    """Refuses to go on from `step` to `steps`, after the change in data or code if there is one."""
    if fork and step >= steps:
        raise UserError(
            f"The run ends at step {steps}, so a fork of {fork} needs more train.steps."
        )
    if changed and not fork and (step >= steps or not options.accept_changes):
        hint = " To resume with the change, pass --accept-changes." if step < steps else ""
        raise OtherRunError(
            f"Since {workdir.path} was trained, there is a change in {changed}. That run is left "
            f"as it is. Choose another --workdir for a new one; --config.init_from={workdir.path} "
            f"starts it from these weights.{hint}"
        )
    if step > steps:
        raise OtherRunError(
            f"{workdir.path} has trained for {step} steps, more than the {steps} asked for. "
            "Choose another --workdir for a shorter run."
        )
    if options.profile and options.profile > steps:
        raise UserError(f"--profile={options.profile} is after the last step, {steps}.")


def _resolve_config(
    config: ConfigDict, workdir: Workdir, fork_name: str | None
) -> tuple[Workdir | None, Fork | None]:
    """Completes the config in place, and returns the run whose weights training starts from."""

    def keep_choices_of(run: Workdir) -> None:
        migrations.keep_stored_defaults(config, stored := run.stored_config())
        if config.optimizer.frozen != stored.optimizer.frozen:
            unfrozen = tasks.for_config(config).model.patterns_to_unfreeze()
            _unfreeze(config, [p for p in unfrozen if p not in stored.optimizer.frozen])

    def check_resumable() -> None:
        if fork_name:
            check_resumes_fork(fork_name, workdir, workdir.record())
        keep_choices_of(workdir)
        defaults = tasks.for_config(config).config.defaults()
        try:
            workdir.check_continues(config, defaults)
        except UserError as error:
            raise OtherRunError(str(error)) from None

    for name in PATH_FIELDS:
        if config.data.get(name):  # Absolute paths let eval.py run from any directory.
            config.data[name] = str(storage.absolute(storage.to_path(config.data[name])))
    if workdir.has_checkpoint():  # A run that will be refused is not copied to the other hosts.
        check_resumable()
    workdir.copy_between_hosts()
    if workdir.has_checkpoint():
        check_resumable()
        return workdir, None
    if fork_name:
        keep_choices_of((fork := Fork.open(fork_name)).source)
        return fork.source, fork
    source = parse_init_from(config.init_from)[0] if config.init_from else None
    if source and (task := source.stored_config().task) != config.task:
        raise UserError(
            f"config.init_from is a model of the task {task!r}, not of {config.task!r}."
        )
    model = tasks.for_config(config, source.read_assets() if source else None).model
    patterns = model.patterns_to_unfreeze()
    if source and patterns:  # What the other run supplies is as good as pretrained.
        inherited = initial_weights.inherited_paths(model)
        covered = ({path for path in model.shapes if matches(path, [p])} for p in patterns)
        patterns = [p for p, paths in zip(patterns, covered, strict=True) if paths - inherited]
    _unfreeze(config, patterns)
    return source, None


def _unfreeze(config: ConfigDict, patterns: list[str]) -> None:
    if patterns:
        _log.info("Not freezing %s, which would start from random weights.", ", ".join(patterns))
        config.optimizer.frozen = tuple(p for p in config.optimizer.frozen if p not in patterns)


def _one_batch(train: Split, size: int) -> Split:
    """Returns records from all over the split, for `--overfit`."""
    stride = max(len(train.summaries) // size, 1)
    return train.subset(train.summaries[::stride][:size], skipped={})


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
