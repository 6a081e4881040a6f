"""What training changes, and what it leaves frozen."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from omnistvg_jax.core import errors
from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.variables import is_state
from omnistvg_jax.training.optimizer import Optimizer, OptimizerState, part_of


class TrainState(struct.PyTreeNode):
    """All that a training step changes. The frozen parameters are passed separately."""

    step: jax.Array
    params: Params
    ema: Params  # The exponential moving average of `params`.
    optimizer: OptimizerState
    # Variables that the forward pass has updated, such as batch statistics. Until it has, their
    # values are among the frozen parameters, which is also where checkpoints store them.
    model_state: Params = struct.field(default_factory=dict)


def split_frozen(params: Params, model: Model) -> tuple[Params, Params]:
    """Returns the variables that the optimiser updates, and all others, model state included."""
    patterns = model.config.optimizer.frozen
    for pattern in patterns:
        # The default is for the shipped backbones, which an ablation or a user's part removes.
        may_be_absent = pattern == "motion/*" or pattern in model.patterns_to_unfreeze()
        if not may_be_absent and not any(matches(path, [pattern]) for path in params):
            meant = errors.closest_name(pattern, {f"{part_of(path)}/*" for path in params}, 0)
            raise UserError(
                f"The pattern {pattern!r} in optimizer.frozen matches no parameter; did you mean "
                f"{meant!r}? Paths look like {min(params)!r}."
            )
    patterns += model.CONSTANTS
    frozen = {p: v for p, v in params.items() if is_state(p) or matches(p, patterns)}
    if len(frozen) == len(params):
        raise UserError("optimizer.frozen leaves no parameter to train.")
    return {p: v for p, v in params.items() if p not in frozen}, frozen


def check_parts(model: Model) -> None:
    """Refuses a rate or a schedule that is for no part of the model."""
    optimizer, optional = model.config.optimizer, model.OPTIONAL_PARTS
    named = {"part_rates": optimizer.part_rates, "linear_parts": optimizer.linear_parts}
    for field, names in named.items():
        for name in set(names) - {"*", *optional}:  # Finding the parts traces the network.
            parts = sorted({part_of(path) for path in model.shapes if not is_state(path)})
            is_pattern = field == "linear_parts" and any(matches(part, [name]) for part in parts)
            if name not in parts and not is_pattern:
                raise errors.unknown_name_error(f"part for optimizer.{field} named", name, parts)


def start(params: Params, optimizer: Optimizer, devices: Devices) -> TrainState:
    """Returns the state at step 0. No two arrays share memory, since the step donates them."""
    if optimizer.factory:
        init = jax.jit(
            lambda params: jax.tree.map(jnp.copy, optimizer.init(params)),
            out_shardings=devices.shardings(optimizer.shapes(params)),
        )
        optimizer_state = init(params)
    else:
        optimizer_state = jax.tree.map(lambda x: devices.put(np.array(x)), optimizer.init(params))
    ema = jax.device_put(params, devices.shardings(params), may_alias=False)
    return TrainState(devices.put(np.int32(0)), params, ema, optimizer_state)


def checkpoint_items(state: TrainState, frozen: Params) -> dict[str, Params]:
    trained = {"params": state.params, "ema": state.ema, **state.optimizer}
    return trained | {"frozen": frozen | state.model_state}


def shapes(model: Model) -> tuple[Params, Params]:
    """Returns the shapes of the trained and the frozen parameters."""
    return split_frozen(model.shapes, model)
