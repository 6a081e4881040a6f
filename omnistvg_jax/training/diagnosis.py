"""Finds where a NaN or an infinity first appears in a training step."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from omnistvg_jax.core.arrays import ATTENTION, Params
from omnistvg_jax.models import variables
from omnistvg_jax.training.step import Gathered, Objective, Scalars

_FLAGS = "nonfinite"  # The collection in which each module's call is flagged.
Flags = dict[str, Scalars]  # By their kind and then by name. A flag above 0 means "not finite".


def find_nonfinite(objective: Objective, params: Params, gathered: Gathered) -> Flags:
    """Flags the arrays of the batch, the weights, each module's output and each loss term.

    The kind "term_gradients" flags each term's gradient with respect to the network's outputs.
    """
    order, outputs = itertools.count(), []

    def flag_call(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result, module = call(*args, **kwargs), context.module
        if context.method_name == "__call__" and module.is_mutable_collection(_FLAGS):
            module.sow(_FLAGS, f"{next(order):06}", _flag(result, allow_masked=True))
            outputs.extend([] if module.path else [result])
        return result

    # Recording attention makes identical layers be traced one by one.
    with nn.intercept_methods(flag_call), variables.recording(attention=True):
        terms, recorded = objective.loss_terms(params, objective.gather_from(gathered))

    recorded.sown.pop(ATTENTION, None)
    sown = {(c, *p.split("/")): x for c, own in recorded.sown.items() for p, x in own.items()}

    def term_gradient(name: str) -> Any:
        def term(outputs: list[Any]) -> jax.Array:
            remaining = iter(outputs)

            def skip_network(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
                """Returns `outputs` in place of a forward pass, and sows what that pass did."""
                is_root = context.method_name == "__call__" and not context.module.path
                if is_root and context.module.is_mutable_collection(_FLAGS):
                    for collection, tree in unflatten_dict(sown).items():
                        for child, values in tree.items():
                            context.module.put_variable(collection, child, values)
                    return next(remaining)
                return call(*args, **kwargs)

            with nn.intercept_methods(skip_network):
                again, _ = objective.loss_terms(params, objective.gather_from(gathered))
            return again[name].sum(where=objective.batch.index >= 0)

        return jax.grad(term, allow_int=True)(outputs)

    batch = jax.tree.leaves_with_path(objective.batch)
    calls = ((*path.rpartition("/"), x) for path, x in recorded.sown.get(_FLAGS, {}).items())
    return {
        "batch": {jax.tree_util.keystr(path).lstrip("."): _flag(x) for path, x in batch},
        "weights": {path: _flag(x) for path, x in (params | objective.frozen).items()},
        "modules": {f"{number} {module}": _flag_of(x) for module, _, number, x in calls},
        "terms": {name: _flag(term) for name, term in terms.items()},
        "term_gradients": {name: _flag(term_gradient(name)) for name in terms},
    }


def explain(flags: Flags, scalars: Mapping[str, Any]) -> str:
    """Says in a few sentences what was not finite. `scalars` has each part's gradient norm."""
    bad = {kind: [name for name in sorted(own) if own[name] > 0] for kind, own in flags.items()}
    modules = [call.partition(" ")[2] for call in sorted(flags["modules"])]
    norms = {n.partition("/")[2]: x for n, x in scalars.items() if n.startswith("gradient_norm/")}
    # The backward pass visits the parts in reverse, so the first of them is nearest the cause.
    backward = dict.fromkeys([*(module.partition("/")[0] for module in modules[::-1]), *norms])
    parts = [part for part in backward if part in norms and not np.isfinite(norms[part])]
    sentences = [f"Not finite: {_listed(bad['terms'], 'loss/')}."] if bad["terms"] else []
    if bad["batch"]:
        sentences.append(f"The batch holds NaN or infinity, in {_listed(bad['batch'])}.")
    elif bad["weights"]:
        sentences.append(f"The weights are not finite, the first {bad['weights'][0]}.")
    elif bad["modules"]:
        module = bad["modules"][0].partition(" ")[2] or "the network"
        sentences.append(f"The first module with an output that is not finite is {module}.")
    elif bad["terms"]:
        sentences.append("The network's outputs are finite, so the cause is in the loss.")
    elif bad["term_gradients"]:
        terms = _listed(bad["term_gradients"], "loss/")
        sentences.append(f"The loss is finite, but the gradient of {terms} is not.")
    elif parts:
        sentences.append(
            f"The forward pass is finite. The gradient is first not finite in {parts[0]}, or "
            "between it and the next part."
        )
    if parts:
        sentences.append(f"The parts whose gradient is not finite: {_listed(parts)}.")
    return " ".join(sentences) or "Every term and gradient is finite, but their sum overflows."


def _flag(tree: Any, allow_masked: bool = False) -> jax.Array:
    """With `allow_masked`, minus infinity counts as finite, since a mask may put it in logits."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return _flag_of([~((x if allow_masked else abs(x)) < jnp.inf).all() for x in floats])


def _flag_of(flags: Any) -> jax.Array:
    return sum((jnp.float32(x).sum() for x in flags), jnp.float32(0))


def _listed(names: list[str], prefix: str = "") -> str:
    return ", ".join(prefix + name for name in names)
