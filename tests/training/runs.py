"""Runs of the model in `linear_model.py`, for tests of the trainer rather than of a model."""

import pathlib

from omnistvg_jax.formats.checkpoints import Checkpoints
from tests import helpers

CONFIG = pathlib.Path(__file__).with_name("linear_model.py")


def train_command(source, workdir, **fields):
    """Trains for 40 steps, with a validation and a checkpoint at steps 20 and 40."""
    defaults = {"optimizer.frozen": "('frozen/*',)", "train.then_evaluate": False}
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    _, _, *flags = helpers.train_command(source, workdir, **defaults | fields)
    return ["train", f"--config={CONFIG}", *flags]


def eval_command(workdir, *flags):
    return ["eval", f"--workdir={workdir}", "--trust-code", *flags]


def saved_steps(workdir):
    return Checkpoints(workdir / "checkpoints").steps()
