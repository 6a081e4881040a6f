"""Lets consecutive runs of a process share what they trace and compile."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from omnistvg_jax.models.base import Model

T = TypeVar("T")


class SharedPrograms:
    """Keeps the programs of the last run, for one that differs only in its seed or `rate_factor`.

    Neither of those is compiled into a program.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._built: dict[str, Any] = {}

    def get(self, name: str, model: Model, build: Callable[[], T]) -> T:
        if (key := _key(model)) != self._key:
            self._key, self._built = key, {}
        if name not in self._built:
            self._built[name] = build()
        return self._built[name]


def _key(model: Model) -> object:
    config, assets = model.config, model.assets.nonempty_fields()
    if "model" not in config.code:
        assets.pop(
            "anchors", None
        )  # They depend on the seed, and the network gets them as weights.
    optimizer = dataclasses.replace(config.optimizer, rate_factor=1.0)
    return dataclasses.replace(config, seed=0, optimizer=optimizer), assets
