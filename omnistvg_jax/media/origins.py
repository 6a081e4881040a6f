"""Tags the videos that we write with their source, so that `search` can skip such copies."""

import contextlib
import pathlib

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import ffmpeg

_PREFIX = "omnistvg_jax made this from "


def identity(name: str, size: int) -> str:
    """Returns an id for a file that survives a move, and does not reveal the file's name."""
    return storage.digest([pathlib.PurePath(name).name, size])


def comment(source: pathlib.Path) -> str:
    """Returns the comment tag for a video that is made from `source`."""
    return _PREFIX + identity(source.name, source.stat().st_size)


def read(path: pathlib.Path) -> str:
    """Returns the identity of the video that this one was made from, if any."""
    with contextlib.suppress(UserError), ffmpeg.read(path) as reader:
        if (tag := reader.container.metadata.get("comment", "")).startswith(_PREFIX):
            return tag.removeprefix(_PREFIX)
    return ""
