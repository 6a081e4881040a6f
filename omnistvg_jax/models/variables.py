"""Runs a Flax module on a flat dictionary of variables, and records what it mutates or sows.

A parameter's path is "encoder/norm/scale". A variable of any other collection is model state, and
its path starts with the collection, as in "batch_stats:encoder/norm/mean".
"""

import contextlib
import contextvars
import dataclasses
import itertools
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors, traverse_util
from jax.interpreters import partial_eval

from omnistvg_jax.core.arrays import ATTENTION, Params
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models import host_initialisers

_LOSSES = ("losses", "loss", "aux_losses", "aux_loss")  # The collections that losses are sown in.
_METRICS = "metrics"


@dataclasses.dataclass
class Recording:
    """What a network gives besides its outputs."""

    train: bool = True  # If false, the network runs as in inference even if it is given a key.
    attention: bool = False  # Whether attention layers sow their weights.
    passes: int = 0  # The number of forward passes that have ended.
    state: Params = dataclasses.field(default_factory=dict)
    # The values of each call to `sow`, by the collection and then by "module/name".
    sown: dict[str, dict[str, tuple[Any, ...]]] = dataclasses.field(default_factory=dict)

    def losses(self, videos: int) -> dict[str, jax.Array]:
        """Returns the sown loss terms, [videos] each. Values under one name are added."""
        return {
            f"{collection}/{name}": _per_video(name, values, videos).sum(0)
            for collection in _LOSSES
            for name, values in self.sown.get(collection, {}).items()
        }

    def metrics(self, videos: int) -> dict[str, jax.Array]:
        """Returns the sown metrics, [videos] each. Values under one name are averaged."""
        sown = self.sown.get(_METRICS, {})
        return {name: _per_video(name, values, videos).mean(0) for name, values in sown.items()}


_recordings: contextvars.ContextVar[tuple[Recording, ...]] = contextvars.ContextVar(
    "recordings", default=()
)


@contextlib.contextmanager
def recording(*, train: bool = True, attention: bool = False) -> Iterator[Recording]:
    """Records every `apply` in the block, however a model's loss calls it. Blocks may be nested."""
    token = _recordings.set((*_recordings.get(), new := Recording(train, attention)))
    try:
        yield new
    finally:
        _recordings.reset(token)


def is_state(path: str) -> bool:
    return ":" in path.partition("/")[0]


class Initializer:
    """Traces `network.init` once, for both the shapes and the random values of the variables."""

    def __init__(self, network: nn.Module, inputs: Any) -> None:
        def init(key: jax.Array, inputs: Any) -> Any:
            mutable = nn.DenyList(["intermediates", ATTENTION])
            return network.init(key, inputs, mutable=mutable)

        self._inputs = inputs
        self._traced, tree = jax.make_jaxpr(init, return_shape=True)(_key(0), inputs)
        self.shapes, numbers = _flatten(tree), itertools.count()
        self._outputs = _flatten(jax.tree.map(lambda _: next(numbers), tree))  # In the jaxpr.

    def __call__(self, seed: int, without: Collection[str] = ()) -> Params:
        """Gives the values of `jax.jit(network.init)`, without compiling it or running it whole."""
        wanted = {index: path for path, index in self._outputs.items() if path not in without}
        needed = [index in wanted for index in range(len(self._traced.out_avals))]
        initialisers, _ = partial_eval.dce_jaxpr(self._traced.jaxpr, needed, instantiate=True)
        arguments = jax.tree.leaves((_key(seed), self._inputs))
        values = host_initialisers.evaluate(initialisers, self._traced.consts, arguments)
        return {wanted[i]: jax.device_put(x) for i, x in zip(sorted(wanted), values, strict=True)}


def _key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl="rbg")  # It compiles and runs faster than Threefry.


def apply(network: nn.Module, params: Params, inputs: Any, key: jax.Array | None) -> Any:
    """Runs in training mode if there is a `key`, from which every random stream is derived."""
    paths = {
        path.replace(":", "/", 1) if is_state(path) else f"params/{path}": path for path in params
    }
    variables = traverse_util.unflatten_dict({k: params[v] for k, v in paths.items()}, sep="/")
    recordings = _recordings.get()
    train = key is not None and all(one.train for one in recordings)
    immutable = ["params"] if train else list(variables)
    immutable += [] if any(one.attention for one in recordings) else [ATTENTION]
    rngs: dict[str, Any] = {"dropout": key} if train else {}
    while True:
        try:
            outputs, mutated = network.apply(
                variables, inputs, train=train, rngs=rngs, mutable=nn.DenyList(immutable)
            )
            break
        except errors.InvalidRngError as error:  # Flax cannot list the streams that a module uses.
            asked = re.search(r'needs PRNG for "(.*)"', str(error))
            if not asked or asked[1] in rngs:
                raise
            parent = key if train and key is not None else jax.random.key(0)
            rngs[asked[1]] = jax.random.fold_in(parent, zlib.crc32(asked[1].encode()) // 2)
    for one in recordings:
        one.passes += 1
    for one, (collection, tree) in itertools.product(recordings, mutated.items()):
        for path, value in traverse_util.flatten_dict(tree, sep="/").items():
            if (name := f"{collection}:{path}") in params:
                one.state[name] = value
            else:
                sown, values = one.sown.setdefault(collection, {}), value
                sown[path] = sown.get(path, ()) + (values if type(values) is tuple else (values,))
    return outputs


def _flatten(variables: Mapping[str, Any]) -> Params:
    return {
        path if collection == "params" else f"{collection}:{path}": value
        for collection, tree in variables.items()
        if collection not in (*_LOSSES, _METRICS)
        for path, value in traverse_util.flatten_dict(tree, sep="/").items()
        if not isinstance(value, tuple)
    }


def _per_video(name: str, values: tuple[Any, ...], videos: int) -> jax.Array:
    """Returns [values, videos]: the mean of each sown value for each video."""
    rows = []
    for value in map(jnp.float32, jax.tree.leaves(values)):
        if value.ndim and len(value) % videos:
            raise UserError(
                f"The sown value {name!r} must be a scalar, or have the videos on its first axis, "
                f"not the shape {value.shape}."
            )
        rows.append(value.reshape(videos, -1).mean(1) if value.ndim else jnp.full(videos, value))
    return jnp.stack(rows)
