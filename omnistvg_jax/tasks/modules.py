"""Runs a Flax module on parameters that are named by their paths."""

from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from omnistvg_jax.structs import Params


def init(model: nn.Module, key: jax.Array, inputs: Any) -> Params:
    """Draws the parameters without running the model."""
    variables = model.lazy_init(key, jax.eval_shape(lambda: inputs))
    return traverse_util.flatten_dict(variables["params"], sep="/")


def apply(model: nn.Module, params: Params, inputs: Any, key: jax.Array | None) -> Any:
    """With a dropout key, the model runs as in training."""
    variables = {"params": traverse_util.unflatten_dict(params, sep="/")}
    rngs = None if key is None else {"dropout": key}
    return model.apply(variables, inputs, train=key is not None, rngs=rngs)
