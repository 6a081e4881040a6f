"""Hungarian matching of queries to targets, solved by SciPy on the host."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment

# Maps costs [B, ..., Q, N] and a target mask [B, ..., N] to each target's query [B, ..., N].
Matcher = Callable[[jax.Array, jax.Array], jax.Array]


def match_on_host(cost: jax.Array, target_mask: jax.Array) -> jax.Array:
    """A `Matcher` that solves all its problems in one callback. Unmatched targets get -1."""
    # SciPy raises on NaN. A diverged step should instead end with a non-finite loss.
    cost = jnp.nan_to_num(jax.lax.stop_gradient(cost), nan=1e6, posinf=1e6, neginf=-1e6)
    result = jax.ShapeDtypeStruct(target_mask.shape, jnp.int32)
    return jax.pure_callback(_solve, result, cost, target_mask)


def _solve(cost: jax.Array, target_mask: jax.Array) -> np.ndarray:
    costs = np.asarray(cost).reshape(-1, *cost.shape[-2:])
    masks = np.asarray(target_mask).reshape(-1, cost.shape[-1])
    queries = np.full(masks.shape, -1, np.int32)
    for problem in np.flatnonzero(masks.any(-1)):
        targets = masks[problem].nonzero()[0]
        rows, columns = linear_sum_assignment(costs[problem][:, targets])
        queries[problem, targets[columns]] = rows
    return queries.reshape(target_mask.shape)
