"""Initial values for single layers of the shared transformer blocks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from omnistvg_jax.networks.attention import BlockSpec

Initializer = nn.initializers.Initializer


def scaled(init: Initializer, scale: float, mean: np.ndarray | float = 0.0) -> Initializer:
    """Returns an initialiser that draws `mean + scale * init(...)`."""

    def draw(key: jax.Array, shape: Sequence[int], *args: Any, **options: Any) -> jax.Array:
        values = init(key, shape, *args, **options)
        return scale * values + jnp.asarray(mean, values.dtype)

    return draw


@dataclasses.dataclass(frozen=True)
class _NamedInitSpec(BlockSpec):
    named_inits: tuple[tuple[str, Initializer], ...] = ()

    def dense(self, features: int, name: str, *, use_bias: bool = True) -> nn.Dense:
        init = dict(self.named_inits).get(name, self.kernel_init)
        spec = dataclasses.replace(self, kernel_init=init)
        return BlockSpec.dense(spec, features, name, use_bias=use_bias)


def with_kernel_inits(spec: BlockSpec, **inits: Initializer) -> BlockSpec:
    """Returns a spec whose dense layers of these names have their own initialisers."""
    return dataclasses.replace(_NamedInitSpec(**vars(spec)), named_inits=tuple(inits.items()))
