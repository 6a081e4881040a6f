"""Evaluates a traced program of initialisers with few compilations.

JAX compiles each operation again for each shape, which takes longer than initialising a small
model. The first values that an "rbg" key draws do not depend on the shape, so all small arrays are
cut from draws of one size, and NumPy scales them. Any other operation is left to JAX.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

_DRAW_SIZE = 2**16
# By the names of their jitted functions, whose arguments are a key and then any bounds.
_SAMPLERS: dict[str, Any] = {
    "_normal": jax.random.normal,
    "_truncated_normal": jax.random.truncated_normal,
    "_uniform": lambda key, low, high, shape: jax.random.uniform(key, shape, np.float32, low, high),
}


def evaluate(jaxpr: core.Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Returns what `jax.core.eval_jaxpr` would."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        results = _without_compiling(equation, inputs) or _with_jax(jaxpr, equation, inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _without_compiling(equation: Any, inputs: list[Any]) -> list[np.ndarray] | None:
    outputs, name = [variable.aval for variable in equation.outvars], equation.primitive.name
    if len(outputs) != 1 or (output := outputs[0]).dtype != np.float32 or output.size > _DRAW_SIZE:
        return None
    sampler = _SAMPLERS.get(equation.params.get("name"))
    if sampler and not any(map(np.ndim, inputs)) and jax.random.key_impl(inputs[0]) == "rbg":
        return [_first_values(sampler(*inputs, shape=(_DRAW_SIZE,)), output)]
    if name == "erf_inv":  # Newer versions of JAX apply it to a uniform draw, for a normal one.
        return [_first_values(jax.lax.erf_inv(np.resize(inputs[0], _DRAW_SIZE)), output)]
    if name == "mul":
        return [np.multiply(*map(np.asarray, inputs), dtype=np.float32)]
    if name == "broadcast_in_dim" and not np.ndim(inputs[0]):
        return [np.full(output.shape, inputs[0], np.float32)]
    return None


def _first_values(flat: jax.Array, like: Any) -> np.ndarray:
    return np.asarray(flat)[: like.size].reshape(like.shape).copy()


def _with_jax(jaxpr: core.Jaxpr, equation: Any, inputs: list[Any]) -> list[Any]:
    variables = [core.Var(variable.aval) for variable in equation.invars]
    alone = {"eqns": [equation.replace(invars=variables)], "outvars": equation.outvars}
    return jax.core.eval_jaxpr(jaxpr.replace(constvars=[], invars=variables, **alone), [], *inputs)
