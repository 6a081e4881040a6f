"""Traces a stack of identical layers once. Each layer keeps its own name and parameters.

`nn.scan` would also compile them once, but it copies their weights and activations into stacks in
every step. XLA inlines these calls, so the step runs as if each layer had been traced.
"""

from typing import Any

import flax.linen as nn

from omnistvg_jax.core.arrays import ATTENTION


def traced_once(parent: nn.Module, layer_type: Any, *, has_dropout: bool = False) -> Any:
    """Returns a class whose layers share a trace if their fields and input shapes agree."""
    # `nn.jit` derives other random keys, which would change a seed's weights and a run's masks.
    is_random = has_dropout or parent.is_initializing()
    if is_random or parent.is_mutable_collection(ATTENTION):  # An inspection sees every call.
        return layer_type
    return nn.jit(layer_type, static_argnames="train")
