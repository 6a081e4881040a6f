"""Tasks: all that the trainer and the commands know of a model and its data."""

from ml_collections import ConfigDict

from omnistvg_jax import errors, validation
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.tasks.moments.task import MomentTask
from omnistvg_jax.tasks.tubes.task import TubeTask

_TASKS: dict[str, type[Task]] = {"tubes": TubeTask, "moments": MomentTask}


def for_config(config: ConfigDict) -> type[Task]:
    """Checks the config, and returns the class of its task."""
    if config.task not in _TASKS:
        raise errors.unknown("task", config.task, _TASKS)
    validation.check_trainer(config)
    _TASKS[config.task].check(config)
    return _TASKS[config.task]
