"""Keeps the frozen models' outputs on disk, keyed by the content of their inputs.

A key holds no file name or frame number, so any command that shows a model the same pixels or the
same text finds the same entry. An entry is exact, so a result never depends on what was cached.
"""

import collections
import contextlib
import contextvars
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import omnistvg_jax
from omnistvg_jax.core import cache_folders, storage
from omnistvg_jax.formats.feature_store import FeatureStore
from omnistvg_jax.pretrained import hub

SIZE_VARIABLE = "OMNISTVG_FEATURE_CACHE_GB"
_DEFAULT_GB = 10.0
Model = TypeVar("Model")
_Compute = Callable[[Iterable[Any]], Iterator[Any]]
is_paused = contextvars.ContextVar("is_paused", default=False)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keeps what is computed in the block from being stored."""
    token = is_paused.set(True)
    try:
        yield
    finally:
        is_paused.reset(token)


def attach(model: Model) -> Model:
    """Gives the cache to each tower of a detector, a scorer or a verifier."""
    fields = vars(model) if model else {}
    towers = {name: tower for name, tower in fields.items() if isinstance(tower, hub.Tower)}
    if (max_bytes := cache_folders.size_limit(SIZE_VARIABLE, _DEFAULT_GB)) and towers:
        store = FeatureStore(storage.cache_dir("features"), max_bytes)
        arithmetic = jax.default_backend(), repr(hub.low_precision_options())
        identity = omnistvg_jax.__version__, hub.identity(fields["source"]), *arithmetic
        for name, tower in towers.items():
            tower.cache = _OutputCache(store, [*identity, name])
    return model


class _OutputCache:
    """A `hub.OutputCache` for a tower that returns an array or a tuple of arrays."""

    def __init__(self, store: FeatureStore, identity: object) -> None:
        self._store, self._identity = store, storage.digest(identity)

    def __call__(self, compute: _Compute, examples: Iterable[Any]) -> Iterator[Any]:
        if is_paused.get():
            yield from compute(examples)
            return
        keyed = ((self._key(example), example) for example in examples)
        found = ((key, example, self._store.read(key)) for key, example in keyed)
        for is_new, run in itertools.groupby(found, lambda entry: entry[2] is None):
            if is_new:  # A run is streamed, so that decoding and computing still overlap.
                yield from self._compute(compute, run)
            else:
                yield from (_unpack(stored or []) for _, _, stored in run)

    def _compute(self, compute: _Compute, run: Iterable[tuple[str, Any, Any]]) -> Iterator[Any]:
        waiting = collections.deque[str]()

        def examples() -> Iterator[Any]:
            for key, example, _ in run:
                waiting.append(key)
                yield example

        for outputs in compute(examples()):
            self._store.write(waiting.popleft(), _pack(outputs))
            yield outputs

    def _key(self, example: Any) -> str:
        hasher = hashlib.sha256(self._identity.encode())
        for leaf in jax.tree.leaves(example):
            hasher.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
        return hasher.hexdigest()[:32]


def _pack(outputs: Any) -> list[np.ndarray]:
    """Puts the names of the types first, because NumPy's files cannot hold bfloat16."""
    leaves = jax.tree.leaves(outputs)
    widened = (x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in leaves)
    return [np.array([leaf.dtype.name for leaf in leaves]), *widened]


def _unpack(stored: list[np.ndarray]) -> Any:
    names, *arrays = stored
    leaves = tuple(x.astype(name) for x, name in zip(arrays, names.tolist(), strict=True))
    return leaves if len(leaves) > 1 else leaves[0]
