"""Tasks own data and scores, and are handed a model. Here a `ConfigDict` becomes typed records."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.core import errors, own_code
from omnistvg_jax.core.errors import UserError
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
    """Checks the config, and returns its task with its model."""
    if (name := config.get("task", "")) not in _KINDS:
        raise errors.unknown("task", name, _KINDS)
    task, model = _KINDS[name]
    if own := config.get("code", {}).get("model"):
        model = own_code.load("model", own)
        if not (isinstance(model, type) and issubclass(model, Model)):
            raise UserError(f"config.code.model must name a subclass of Model, not {own}.")
    return task(model.read(settings.concrete(config), assets or {}))
