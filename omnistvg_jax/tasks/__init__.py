"""Tasks own data and scores, and are handed a model. Here a `ConfigDict` becomes typed records."""

import typing
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.core import errors, user_code
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import DataConfig, Recipe
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.omnitube.model import OmniTubeModel
from omnistvg_jax.models.open.model import OpenModel
from omnistvg_jax.models.rgtr.model import RgtrModel
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.tasks.candidates import CandidateTask
from omnistvg_jax.tasks.moments import MomentTask
from omnistvg_jax.tasks.tubes import TubeTask

_KINDS: dict[str, tuple[type[Task], type[Model]]] = {
    "tubes": (TubeTask, OmniTubeModel),
    "open": (CandidateTask, OpenModel),
    "moments": (MomentTask, RgtrModel),
}


def for_config(config: ConfigDict, assets: Mapping[str, Any] | None = None) -> Task:
    """Checks the config, and any stored assets, and returns the task with its model."""
    if (name := config.get("task", "")) not in _KINDS:
        raise errors.unknown_name_error("task", name, _KINDS)
    task, model = _KINDS[name]
    if own := config.get("code", {}).get("model"):
        model = user_code.load("model", own)
        if not (isinstance(model, type) and issubclass(model, Model)):
            raise UserError(f"config.code.model must name a subclass of Model, not {own}.")
    built = model.read(settings.concrete(config), assets or {})
    if assets is not None:
        try:
            built.check_assets()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"The model's assets.json is damaged: {errors.first_line(error)}. Put back the "
                "file that was written with its weights."
            ) from error
    return task(built)


def data_of(config: ConfigDict) -> DataConfig:
    """Reads `config.data`, and runs no code that the config names."""
    return typing.get_type_hints(_shipped(config))["data"].read(
        config.data.to_dict(), "config.data"
    )


def _shipped(config: ConfigDict) -> type[Recipe]:
    return typing.get_type_hints(_KINDS[config.task][1])["config"]


def check_fields(config: ConfigDict) -> None:
    """Refuses a field that nothing reads. A stored config is not held to this.

    A model of one's own may start from a shipped config, so the shipped model's fields may stay.
    """
    own = type(for_config(config).config)
    known = dict.fromkeys(["task", *own.names(), *_shipped(config).names()])
    for name in settings.flatten(config):
        if not any(f"{name}.".startswith(f"{field}.") for field in known):
            raise errors.unknown_name_error("config field", name, known)
