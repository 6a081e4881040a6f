"""Runs a Flax module on parameters that are named by their paths."""

from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from jax.interpreters import partial_eval

from omnistvg_jax.structs import Params


def init(model: nn.Module, key: jax.Array, inputs: Any) -> Params:
    """Draws the parameters without running the model.

    Flax's `lazy_init` would run, and compile one by one, all operations that need no input. `jit`
    would compile a generator for each parameter, where this compiles one for each shape.
    """
    traced, shapes = jax.make_jaxpr(model.init, return_shape=True)(key, inputs)
    draws, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
    values = jax.core.eval_jaxpr(draws, traced.consts, *jax.tree.leaves((key, inputs)))
    variables = jax.tree.unflatten(jax.tree.structure(shapes), map(jax.numpy.asarray, values))
    return traverse_util.flatten_dict(variables["params"], sep="/")


def apply(model: nn.Module, params: Params, inputs: Any, key: jax.Array | None) -> Any:
    """With a dropout key, the model runs as in training."""
    variables = {"params": traverse_util.unflatten_dict(params, sep="/")}
    rngs = None if key is None else {"dropout": key}
    return model.apply(variables, inputs, train=key is not None, rngs=rngs)
