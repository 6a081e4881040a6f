"""A run's log at Weights & Biases."""

import pathlib
import secrets
from typing import Any

from omnistvg_jax import settings
from omnistvg_jax.core import optional, storage
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.formats.workdir import Workdir

FORMAT_VERSION = 1


def check(project: str) -> Any:
    """Returns the library, before any video is decoded."""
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
        raise UserError(
            f"Weights & Biases refused: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from error
    return wandb


def start(project: str, workdir: storage.Path, local: pathlib.Path, *, continues: bool) -> Any:
    """The log's name is kept in the workdir, so that a continued run adds to it."""
    wandb, note, (team, _, name) = check(project), workdir / "wandb.json", project.rpartition("/")
    if not (continues and note.exists()):
        storage.write_json(note, {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)})
    try:
        run = wandb.init(
            entity=team or None,
            project=name,
            id=storage.read_object(note, FORMAT_VERSION).get("id"),
            resume="allow",
            name=storage.absolute(workdir).name,
            dir=local,
            config=settings.flatten(Workdir(workdir).stored_config()),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases refused: {error}") from error
    # Its own step may only rise, and a run may go back to an earlier checkpoint.
    run.define_metric("*", step_metric="step")
    return run
