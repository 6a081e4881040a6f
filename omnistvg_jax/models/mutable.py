"""The losses that a network's modules give with `self.sow("losses", name, value)`."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from omnistvg_jax.core.errors import UserError

COLLECTIONS = ("losses", "loss", "aux_losses", "aux_loss")
_collector: contextvars.ContextVar[tuple[dict[str, Any], int]] = contextvars.ContextVar("sown")


@contextlib.contextmanager
def collecting(videos: int) -> Iterator[dict[str, jax.Array]]:
    """Gives the terms that are sown within it, [videos] each, whatever calls `Model.apply`."""
    terms: dict[str, jax.Array] = {}
    token = _collector.set((terms, videos))
    try:
        yield terms
    finally:
        _collector.reset(token)


def add(collections: Mapping[str, Any]) -> None:
    if not (collector := _collector.get(None)):
        return
    terms, videos = collector
    for name, values in traverse_util.flatten_dict(dict(collections), sep="/").items():
        for value in jax.tree.leaves(values):
            terms[name] = terms.get(name, 0) + _by_video(name, jnp.float32(value), videos)


def _by_video(name: str, value: jax.Array, videos: int) -> jax.Array:
    if not value.ndim:
        return jnp.broadcast_to(value, videos)
    if len(value) % videos:
        raise UserError(
            f"The sown loss {name!r} must be a scalar, or have the videos on its first axis, not "
            f"the shape {value.shape}."
        )
    return value.reshape(videos, -1).mean(1)
