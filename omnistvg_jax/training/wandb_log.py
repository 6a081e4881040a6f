"""Logs a run to Weights & Biases."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from omnistvg_jax import settings
from omnistvg_jax.core import optional, storage
from omnistvg_jax.core.errors import TerminatedError, UserError, first_line
from omnistvg_jax.formats.workdir import Workdir

FORMAT_VERSION = 1


def check(project: str) -> Any:
    """Checks the project's name and the login, and returns the `wandb` module."""
    if project.count("/") > 1 or not all(project.split("/")):
        raise UserError(f"--wandb takes PROJECT or TEAM/PROJECT, not {project!r}.")
    wandb = optional.require("wandb", "--wandb", "wandb")
    try:
        wandb.Settings(project=project.rpartition("/")[2])
    except wandb.Error as error:
        raise UserError(f"--wandb: {first_line(error)}.") from error
    try:
        if wandb.setup().settings.mode in ("online", "run", "shared"):
            wandb.login(verify=False)
    except wandb.Error as error:
        hint = "Run `wandb login`, or set WANDB_MODE=offline."
        raise UserError(f"Weights & Biases refused: {error}\n{hint}") from error
    return wandb


@contextlib.contextmanager
def start(project: str, workdir: storage.Path, resuming: bool) -> Iterator[Any]:
    """Yields the `wandb` run. Its id is kept in the workdir, so that resuming continues it."""
    wandb, path, (team, _, name) = check(project), workdir / "wandb.json", project.rpartition("/")
    if not (resuming and path.exists()):
        storage.write_json(path, {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)})
    try:
        run = wandb.init(
            entity=team or None,
            project=name,
            id=storage.read_object(path, FORMAT_VERSION).get("id"),
            resume="allow",
            name=storage.absolute(workdir).name,
            dir="." if storage.is_remote(workdir) else str(workdir),
            config=settings.flatten(Workdir(workdir).stored_config()),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases refused: {error}") from error
    # wandb's own step can only increase, but a run may go back to an earlier checkpoint.
    run.define_metric("*", step_metric="step")
    try:
        yield run
    except BaseException as error:
        if isinstance(error, TerminatedError):
            run.mark_preempting()
        run.finish(exit_code=1)
        raise
    run.finish(exit_code=0)
