"""AdamW or LAMB with a rate and a schedule for each part, and the weights' moving average."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.recipe import Updates

_EMA_BATCH = 32  # The batch size for which `ema_decay` is given.
_SCALING_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}


def part_of(path: str) -> str:
    return path.partition("/")[0]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    settings: Updates
    steps: int
    batch_size: int

    def rate(self, part: str, step: jax.Array) -> jax.Array:
        """Returns the learning rate of update number `step`, counted from 0."""
        settings = self.settings
        base = settings.part_rates.get(part, settings.learning_rate)
        scale = (self.batch_size / settings.base_batch_size) ** _SCALING_POWERS[settings.scaling]
        warm = settings.warmup * self.steps
        risen = (step + 1) / (warm + 1)
        if matches(part, settings.linear_parts):
            return base * scale * jnp.minimum(risen, (self.steps - step) / (self.steps - warm))
        # These parts have no warm-up of their own, so a scaled-up rate rises from the base rate.
        ramp = jnp.minimum(scale, 1 + max(scale - 1, 0) * risen)
        return base * ramp * jnp.where(step < settings.drop_after * self.steps, 1.0, 0.1)

    def update(
        self, params: Params, gradients: Params, moments: tuple[Params, Params], step: jax.Array
    ) -> tuple[Params, tuple[Params, Params]]:
        """Returns the new parameters, and Adam's new first and second moments."""
        settings = self.settings
        clip = optax.clip_by_global_norm(settings.clip_norm)
        gradients, _ = clip.update(gradients, optax.EmptyState())
        updates, adam = optax.scale_by_adam().update(
            gradients, optax.ScaleByAdamState(step, *moments)
        )
        decay = optax.add_decayed_weights(settings.weight_decay)
        updates, _ = decay.update(updates, optax.EmptyState(), params)
        if settings.name == "lamb":
            # Biases, norms and layers that start at zero would hardly move at their own norm.
            matrices = {path: update for path, update in updates.items() if update.ndim > 1}
            updates |= optax.scale_by_trust_ratio(min_norm=1.0).update(
                matrices, optax.EmptyState(), {path: params[path] for path in matrices}
            )[0]
        rates = {part: self.rate(part, step) for part in set(map(part_of, params))}
        updates = {path: -rates[part_of(path)] * update for path, update in updates.items()}
        return optax.apply_updates(params, updates), (adam.mu, adam.nu)

    def average(self, ema: Params, params: Params, step: jax.Array) -> Params:
        """Spans the same number of videos at any batch size, and soon forgets the first weights."""
        steady = self.settings.ema_decay ** (self.batch_size / _EMA_BATCH)
        decay = jnp.minimum(steady, (1 + step) / (10 + step))
        return optax.incremental_update(params, ema, 1 - decay)
