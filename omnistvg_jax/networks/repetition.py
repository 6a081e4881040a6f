"""Traces a stack of identical layers once. Each layer keeps its own name and parameters.

`nn.scan` would also compile them once, but it copies their weights and activations into stacks in
every step. XLA inlines these calls, so the step runs as if each layer had been traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from omnistvg_jax.core.arrays import ATTENTION


def traced_once(parent: nn.Module, layer_type: Any) -> Callable[..., Any]:
    """Returns a constructor whose layers share a trace if their fields and input shapes agree."""
    if parent.is_initializing():  # `nn.jit` would change the values that a seed gives.
        return layer_type
    jitted = functools.partial(nn.jit, layer_type, static_argnames="train")
    if parent.is_mutable_collection(ATTENTION):  # Whoever inspects the network sees every call.
        return lambda *fields, **named: jitted()(*fields, **named)
    return jitted()
