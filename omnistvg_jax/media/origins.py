"""Clips and drawings name the video that they were made from, so that a search can tell them."""

import contextlib
import pathlib

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import ffmpeg

_PREFIX = "omnistvg_jax made this from "


def identity(name: str, size: int) -> str:
    """Stands for a file wherever it is moved, and does not give its name away."""
    return storage.digest([pathlib.PurePath(name).name, size])


def comment(source: pathlib.Path) -> str:
    """Returns the comment tag for a video that is made from `source`."""
    return _PREFIX + identity(source.name, source.stat().st_size)


def read(path: pathlib.Path) -> str:
    """Returns the identity of the video that this one was made from, if any."""
    with contextlib.suppress(UserError), ffmpeg.read(path) as reader:
        if (said := reader.container.metadata.get("comment", "")).startswith(_PREFIX):
            return said.removeprefix(_PREFIX)
    return ""
