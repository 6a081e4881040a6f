"""What training changes, and what it leaves frozen."""

import jax
import jax.numpy as jnp
from flax import struct
from ml_collections import ConfigDict

from omnistvg_jax.errors import UserError
from omnistvg_jax.structs import Params, matches
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.devices import Devices


class TrainState(struct.PyTreeNode):
    """Holds the trained parameters only. The frozen ones travel beside it."""

    step: jax.Array
    params: Params
    ema: Params
    moments: tuple[Params, Params]


def root_key(seed: int) -> jax.Array:
    """XLA's own generator compiles and runs faster than JAX's default, Threefry."""
    return jax.random.key(seed, impl="rbg")


def separate(params: Params, task: Task, config: ConfigDict) -> tuple[Params, Params]:
    """Returns the trained and the frozen parameters."""
    patterns = config.optimizer.frozen
    for pattern in patterns:
        # The default freezes the motion backbone, which an ablation removes.
        if pattern != "motion/*" and not any(matches(path, [pattern]) for path in params):
            raise UserError(
                f"The pattern {pattern!r} in optimizer.frozen matches no parameter. Paths look "
                f"like {min(params)!r}."
            )
    frozen = {p: v for p, v in params.items() if matches(p, (*patterns, *task.constants))}
    return {p: v for p, v in params.items() if p not in frozen}, frozen


def start(params: Params) -> TrainState:
    """Every array is its own copy, because the training step reuses their memory."""
    first, second = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    return TrainState(jnp.int32(0), params, jax.tree.map(jnp.copy, params), (first, second))


def start_sharded(params: Params, devices: Devices) -> TrainState:
    return jax.jit(start, out_shardings=devices.shardings(jax.eval_shape(start, params)))(params)


def shapes(task: Task, config: ConfigDict) -> tuple[Params, Params]:
    """Returns the shapes of the trained and the frozen parameters."""
    return separate(jax.eval_shape(task.init, root_key(0)), task, config)
