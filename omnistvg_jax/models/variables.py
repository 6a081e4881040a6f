"""Runs a Flax module on a flat dictionary of variables, and records what it mutates.

A parameter's path is "encoder/norm/scale". A variable of any other collection is model state, and
its path starts with the collection, as in "batch_stats:encoder/norm/mean".
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.interpreters import partial_eval

from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import UserError

_LOSSES = ("losses", "loss", "aux_losses", "aux_loss")  # The collections that losses are sown in.


@dataclasses.dataclass
class Mutations:
    """What a network in training mode gives besides its outputs."""

    videos: int
    losses: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # [videos] each
    state: Params = dataclasses.field(default_factory=dict)


_recording: contextvars.ContextVar[Mutations] = contextvars.ContextVar("mutations")


@contextlib.contextmanager
def recording(videos: int) -> Iterator[Mutations]:
    """Records the mutations of every `apply` in the block, however a model's loss calls it."""
    token = _recording.set(mutations := Mutations(videos))
    try:
        yield mutations
    finally:
        _recording.reset(token)


def is_state(path: str) -> bool:
    return ":" in path.partition("/")[0]


class Initializer:
    """Traces `network.init` once, for both the shapes and the random values of the variables."""

    def __init__(self, network: nn.Module, inputs: Any) -> None:
        self._inputs = inputs
        self._traced, self._tree = jax.make_jaxpr(network.init, return_shape=True)(_key(0), inputs)
        self.shapes = _flatten(self._tree)

    def __call__(self, seed: int) -> Params:
        """Runs the initialisers one by one, without the forward pass.

        `jax.jit(network.init)` gives the same values, but compiles a generator for each parameter,
        where this compiles one for each shape.
        """
        initialisers, _ = partial_eval.dce_jaxpr(self._traced.jaxpr, True, instantiate=True)
        arguments = jax.tree.leaves((_key(seed), self._inputs))
        values = jax.core.eval_jaxpr(initialisers, self._traced.consts, *arguments)
        return _flatten(
            jax.tree.unflatten(jax.tree.structure(self._tree), map(jnp.asarray, values))
        )


def _key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl="rbg")  # It compiles and runs faster than Threefry.


def apply(network: nn.Module, params: Params, inputs: Any, key: jax.Array | None) -> Any:
    """Runs in training mode if there is a dropout key."""
    paths = {
        path.replace(":", "/", 1) if is_state(path) else f"params/{path}": path for path in params
    }
    variables = traverse_util.unflatten_dict({k: params[v] for k, v in paths.items()}, sep="/")
    if key is None:
        return network.apply(variables, inputs, train=False)
    mutable = [*_LOSSES, *(variables.keys() - {"params"})]
    outputs, mutated = network.apply(
        variables, inputs, train=True, rngs={"dropout": key}, mutable=mutable
    )
    if mutations := _recording.get(None):
        mutations.state |= _flatten(mutated)
        sown = {name: mutated[name] for name in _LOSSES if name in mutated}
        for name, values in traverse_util.flatten_dict(sown, sep="/").items():
            for value in jax.tree.leaves(values):
                term = _per_video(name, jnp.float32(value), mutations.videos)
                mutations.losses[name] = mutations.losses.get(name, 0) + term
    return outputs


def _flatten(variables: Mapping[str, Any]) -> Params:
    return {
        path if collection == "params" else f"{collection}:{path}": value
        for collection, tree in variables.items()
        if collection not in _LOSSES
        for path, value in traverse_util.flatten_dict(tree, sep="/").items()
    }


def _per_video(name: str, value: jax.Array, videos: int) -> jax.Array:
    if not value.ndim:
        return jnp.broadcast_to(value, videos)
    if len(value) % videos:
        raise UserError(
            f"The sown loss {name!r} must be a scalar, or have the videos on its first axis, not "
            f"the shape {value.shape}."
        )
    return value.reshape(videos, -1).mean(1)
