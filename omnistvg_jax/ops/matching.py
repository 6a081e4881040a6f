"""Hungarian matching of queries to targets, solved by SciPy on the host or by Optax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epy
from jax.experimental.buffer_callback import buffer_callback
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.ops import named_callback

with epy.lazy_imports():  # Only training needs it.
    import optax

# Maps costs [B, ..., Q, N] and a target mask [B, ..., N] to each target's query [B, ..., N].
Matcher = Callable[[jax.Array, jax.Array], jax.Array]
_HANDLER = "omnistvg_match"


def match_on_host(cost: jax.Array, target_mask: jax.Array) -> jax.Array:
    """A `Matcher` that solves all its problems in one callback. Unmatched targets get -1."""
    result = jax.ShapeDtypeStruct(target_mask.shape, jnp.int32)

    def in_place(_: object, output: Any, *arguments: Any) -> None:
        np.asarray(output)[...] = _solve(*map(np.asarray, arguments))

    def by_name(cost: jax.Array, target_mask: jax.Array) -> Any:
        return jax.ffi.ffi_call(_HANDLER, result)(jnp.float32(cost), target_mask.astype(bool))

    # `pure_callback` has large arguments copied by another of the CPU's threads. That never
    # happens if all of them are in a callback, as on a machine with one core.
    return jax.lax.platform_dependent(
        _finite(cost),
        target_mask,
        cpu=by_name if named_callback.IS_NEEDED else buffer_callback(in_place, result),
        default=functools.partial(jax.pure_callback, _solve, result),
    )


@jax.jit  # A network calls it many times with the same shapes, which are then traced once.
def match_on_device(cost: jax.Array, target_mask: jax.Array) -> jax.Array:
    """A `Matcher` with no callback. There must be no more targets than queries."""

    def solve(cost: jax.Array, mask: jax.Array) -> jax.Array:
        # A padded target has the same cost for every query, so it cannot displace a real target.
        targets, queries = optax.assignment.hungarian_algorithm(jnp.where(mask, cost, 0).T)
        return jnp.where(mask, jnp.empty(len(mask), jnp.int32).at[targets].set(queries), -1)

    assert cost.shape[-1] <= cost.shape[-2]
    return jnp.vectorize(solve, signature="(q,n),(n)->(n)")(_finite(cost), target_mask)


MATCHERS: dict[str, Matcher] = {"host": match_on_host, "device": match_on_device}


def _finite(cost: jax.Array) -> jax.Array:
    """Replaces non-finite costs, so that a diverged step ends with a NaN loss and not a crash."""
    return jnp.nan_to_num(jax.lax.stop_gradient(cost), nan=1e6, posinf=1e6, neginf=-1e6)


def _solve(cost: Any, target_mask: Any) -> np.ndarray:
    costs = np.asarray(cost).reshape(-1, *cost.shape[-2:])
    masks = np.asarray(target_mask).reshape(-1, cost.shape[-1])
    queries = np.full(masks.shape, -1, np.int32)
    counts = masks.sum(-1)
    # A lone target takes its cheapest query. Most sentences have one moment, so this saves calls.
    problems, lone = np.nonzero(masks & (counts == 1)[:, None])
    queries[problems, lone] = costs[problems, :, lone].argmin(-1)
    for problem in np.flatnonzero(counts > 1):
        targets = masks[problem].nonzero()[0]
        rows, columns = linear_sum_assignment(costs[problem][:, targets])
        queries[problem, targets[columns]] = rows
    return queries.reshape(target_mask.shape)


if named_callback.IS_NEEDED:
    named_callback.register(_HANDLER, lambda cost, target_mask: _solve(cost, target_mask))
