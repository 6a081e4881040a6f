"""Attributes a step's FLOPs and its time to the parts of the model."""

import collections
import math
import pathlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from omnistvg_jax.models.base import Model, with_model_fields

_INSTRUCTION = re.compile(r'%?([\w.-]+) = .*op_name="([^"]*)"')


def part(scope: str, parts: Collection[str]) -> str:
    """Finds the outermost part in a scope such as `transpose(jvp(OmniTube))/encoder/layer_0`."""
    return next((word for word in re.findall(r"\w+", scope) if word in parts), "other")


def for_counting(model: Model) -> Model:
    """Turns off rematerialisation, which adds FLOPs, and cuDNN, whose FLOPs cannot be counted."""
    return with_model_fields(model, remat=False, fused_attention=False)


def flops(jaxpr: Any, parts: Collection[str]) -> collections.Counter[str]:
    """Counts the FLOPs of matmuls and convolutions, as PyTorch does, ignoring dead code."""
    return _flops(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], parts, "")


def _flops(jaxpr: Any, parts: Collection[str], scope: str) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for equation in jaxpr.eqns:
        inner_scope = f"{scope}/{equation.source_info.name_stack}"
        if terms := _terms_in_each_output(equation):
            counts[part(inner_scope, parts)] += round(2 * terms * equation.outvars[0].aval.size)
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        inners = list(core.jaxprs_in_params(equation.params))
        # Only one branch of `platform_dependent` runs, so count the last, which is the default.
        for inner in inners[-1:] if equation.params.get("branches_platforms") else inners:
            counts.update({k: repeats * n for k, n in _flops(inner, parts, inner_scope).items()})
    return counts


def _terms_in_each_output(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (_, summed), _ = params["dimension_numbers"]
        return math.prod(equation.invars[1].aval.shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        _, *summed = params["dimension_numbers"].rhs_spec
        # A strided convolution's gradient dilates its input with zeros, which do not count.
        terms = math.prod(equation.invars[1].aval.shape[axis] for axis in summed)
        return terms / math.prod(params["lhs_dilation"])
    return 0


def time_shares(
    trace: pathlib.Path,
    program: str,
    parts: Collection[str],
    named: Mapping[str, str] | None = None,
) -> dict[str, float]:
    """Reads the newest profiler trace under `trace`; `program` is the gradients' HLO text.

    `named` assigns instructions to parts, whatever their scope.
    """
    scopes = {**dict(_INSTRUCTION.findall(program)), **(named or {})}
    profile = jax.profiler.ProfileData.from_file(str(max(trace.rglob("*.xplane.pb"))))
    nanoseconds: dict[str, float] = collections.defaultdict(float)
    for plane in profile.planes:
        for line in plane.lines:
            for event in line.events:
                if instruction := (stats := dict(event.stats)).get("hlo_op"):
                    updating = "update" in stats.get("hlo_module", "")
                    scope = "optimizer" if updating else scopes.get(instruction, "")
                    nanoseconds[part(scope, parts)] += event.duration_ns
    total = sum(nanoseconds.values())
    return {name: value / total for name, value in nanoseconds.items()}
