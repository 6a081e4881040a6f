"""How OmniTube's config differs from earlier releases', so that their runs and files still work.

`config.defaults_version` is 1 in a config that comes from release 892275e, and 2 in later ones.
"""

import logging
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

_log = logging.getLogger(__name__)
# New fields of `config.model`: the value that does what version 1 did, and today's default.
_ADDED: dict[str, tuple[Any, Any]] = {"pointing": (False, True), "word_head": ("query", "match")}
# Defaults that have moved in some variant, from the first value to the second.
_MOVED: dict[str, tuple[Any, Any]] = {
    **{f"model.{name}": values for name, values in _ADDED.items()},
    "loss.inside_weight": (0.0, 2.0),
}
_ONCE_NUMBERS = "data.position_base", "inference.keep_threshold"  # Their default is now "auto".


def complete(config: ConfigDict) -> ConfigDict:
    """Adds what version 1 lacks to a stored config, or to a user's copy of a config file."""
    if config.get("task") == "tubes" and "defaults_version" not in config:
        with config.unlocked():
            config.defaults_version = 1
            for name, (old, _) in _ADDED.items():
                config.model[name] = config.model.get(name, old)
    return config


def follow(config: ConfigDict, earlier: ConfigDict, typed: Collection[str]) -> None:
    """Takes back, in place, the defaults that have moved since the run `earlier` began.

    Args:
        typed: the fields that the command sets, which are the user's whatever their value.
    """
    if (earlier.get("defaults_version"), config.get("defaults_version")) != (1, 2):
        return
    kept = {
        name: old
        for name, (old, new) in _MOVED.items()
        if name not in typed and (earlier[name], config[name]) == (old, new)
    }
    config.update_from_flattened_dict({"defaults_version": 1, **kept})
    if kept:
        fields = ", ".join(f"{name}={value}" for name, value in kept.items())
        _log.info("Keeping the earlier run's defaults, which have since moved: %s", fields)


def resume(config: ConfigDict, stored: ConfigDict, typed: Collection[str]) -> None:
    """Does what `follow` does, for the same run. It also keeps its numbers in place of "auto"."""
    follow(config, stored, typed)
    if (
        "drops" in config.optimizer
        and "drops" not in stored.optimizer
        and "optimizer.drops" not in typed
    ):
        with config.unlocked():
            del config.optimizer.drops
    for name in _ONCE_NUMBERS:
        group, field = name.split(".")
        if name not in typed and config[group].get(field) == "auto" and field in stored[group]:
            with config.ignore_type():
                config[group][field] = stored[group][field]
