"""AdamW or LAMB with a rate and a schedule for each part, and the weights' moving average."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.recipe import OptimizerConfig

_EMA_BATCH = 32  # The batch size for which `ema_decay` is given.
_DECAYS = 0.9, 0.999  # Of Adam's moments.
_SCALING_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}


def part_of(path: str) -> str:
    return path.partition("/")[0]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    settings: OptimizerConfig
    steps: int
    batch_size: int

    def learning_rate(self, part: str, step: jax.Array) -> jax.Array:
        """Returns the learning rate of update number `step`, counted from 0."""
        settings = self.settings
        base = settings.part_rates.get(part, settings.learning_rate)
        scale = (self.batch_size / settings.base_batch_size) ** _SCALING_POWERS[settings.scaling]
        warm = settings.warmup * self.steps
        risen = (step + 1) / (warm + 1)
        if matches(part, settings.linear_parts):
            return base * scale * jnp.minimum(risen, (self.steps - step) / (self.steps - warm))
        shares = settings.drop_after * np.arange(1, settings.drops + 1)
        dropped = jnp.where(step < shares * self.steps, 1.0, 0.1).prod()
        return base * scale * jnp.minimum(risen, 1) * dropped

    def update(
        self,
        params: Params,
        gradients: Params,
        moments: tuple[Params, Params],
        step: jax.Array,
        norm: jax.Array,
    ) -> tuple[Params, tuple[Params, Params]]:
        """Returns the new parameters and Adam's moments, or the old ones if `norm` is not finite.

        All that varies is in a few scalars. Optax's chain, and a choice between two whole states,
        take several times as long to compile.
        """
        settings, finite = self.settings, jnp.isfinite(norm)
        factor = jnp.minimum(1, settings.clip_norm / norm)
        clipped = jax.tree.map(lambda x: jnp.where(finite, factor * x, 0), gradients)
        first, second = (
            optax.tree.update_moment(clipped, moment, jnp.where(finite, decay, 1), order)
            for order, (moment, decay) in enumerate(zip(moments, _DECAYS, strict=True), 1)
        )
        scales = [1 / (1 - decay ** (step + 1)) for decay in _DECAYS]
        rates = {
            part: finite * self.learning_rate(part, step) for part in set(map(part_of, params))
        }

        def moved(path: str, param: jax.Array) -> jax.Array:
            update = scales[0] * first[path] / (jnp.sqrt(scales[1] * second[path]) + 1e-8)
            update += settings.weight_decay * param
            # Biases, norms and layers that start at zero would hardly move at their own norm.
            if settings.name == "lamb" and param.ndim > 1:
                trust = optax.scale_by_trust_ratio(min_norm=1.0)
                update, _ = trust.update(update, optax.EmptyState(), param)
            return param - rates[part_of(path)] * update

        return {path: moved(path, param) for path, param in params.items()}, (first, second)

    def ema_step_size(self, step: jax.Array) -> jax.Array:
        """Returns the new weights' share in the moving average.

        That spans the same number of videos at any batch size, and soon forgets the first weights.
        """
        steady = self.settings.ema_decay ** (self.batch_size / _EMA_BATCH)
        return 1 - jnp.minimum(steady, (1 + step) / (10 + step))
