"""Optax's AdamW or LAMB, with a learning rate schedule for each part of the model."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.recipe import OptimizerConfig

Moments = tuple[Params, Params]  # Adam's first and second moments.
_EMA_BATCH_SIZE = 32  # The batch size to which `ema_decay` refers.
_SCALING_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}


def part_of(path: str) -> str:
    """Returns the top-level submodule, such as "encoder", that a parameter belongs to."""
    return path.partition("/")[0]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    steps: int
    batch_size: int

    def learning_rate(self, part: str, step: jax.Array) -> jax.Array:
        """Warms up linearly, then decays linearly or drops tenfold. `step` counts from 0."""
        config, warmup_steps = self.config, self.config.warmup * self.steps
        scale = (self.batch_size / config.base_batch_size) ** _SCALING_POWERS[config.scaling]
        peak = scale * config.part_rates.get(part, config.learning_rate)
        warmup = optax.linear_schedule(1 / (warmup_steps + 1), 1.0, warmup_steps)
        if matches(part, config.linear_parts):
            decay = optax.linear_schedule(peak, 0.0, self.steps - warmup_steps, warmup_steps)
        else:
            drops = {n * config.drop_after * self.steps: 0.1 for n in range(1, config.drops + 1)}
            decay = optax.piecewise_constant_schedule(peak, drops)
        return warmup(step) * decay(step)

    def update(
        self, params: Params, gradients: Params, moments: Moments, step: jax.Array, norm: jax.Array
    ) -> tuple[Params, Moments]:
        """Returns the new parameters and moments, or the old ones if `norm` is not finite."""
        config, parts = self.config, {path: part_of(path) for path in params}
        # Biases and normalisation scales are too small for LAMB's trust ratio to let them move.
        layerwise = {path: config.name == "lamb" and x.ndim > 1 for path, x in params.items()}
        rates = {part: optax.scale(-self.learning_rate(part, step)) for part in set(parts.values())}
        optimizer = optax.chain(
            optax.scale(jnp.minimum(1, config.clip_norm / norm)),  # Clips the gradients' norm.
            optax.scale_by_adam(),
            optax.add_decayed_weights(config.weight_decay),
            optax.masked(optax.scale_by_trust_ratio(min_norm=1.0), layerwise),
            optax.partition(rates, parts),
        )

        def apply() -> tuple[Params, Moments]:
            # Only Adam has state. Checkpoints store its moments, and not Optax's own structure.
            adam = optax.ScaleByAdamState(step, *moments)
            state = optax.tree.set(optimizer.init(params), ScaleByAdamState=adam)
            updates, state = optimizer.update(gradients, state, params)
            adam = optax.tree.get(state, "ScaleByAdamState")
            return optax.apply_updates(params, updates), (adam.mu, adam.nu)

        # Selecting between the two results with `where` would not update the arrays in place.
        return jax.lax.cond(jnp.isfinite(norm), apply, lambda: (params, moments))

    def ema_step_size(self, step: jax.Array) -> jax.Array:
        """Returns 1 - decay. The decay warms up, and spans as many videos at any batch size."""
        decay = self.config.ema_decay ** (self.batch_size / _EMA_BATCH_SIZE)
        return 1 - jnp.minimum(decay, (1 + step) / (10 + step))
