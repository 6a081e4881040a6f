"""A task reads a kind of prepared data and scores predictions on it, for any model of that kind."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax.models import registry
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.tasks.candidates import CandidateTask
from omnistvg_jax.tasks.moments import MomentTask
from omnistvg_jax.tasks.tubes import TubeTask

_TASKS: dict[str, type[Task]] = {"tubes": TubeTask, "open": CandidateTask, "moments": MomentTask}


def for_config(config: ConfigDict, assets: Mapping[str, Any] | None = None) -> Task:
    """Validates the config, and any stored assets, and returns the task with its model."""
    model = registry.build(config, assets)
    return _TASKS[config.task](model)
