"""Optax's AdamW, LAMB or Muon, or a user's optimiser, with a schedule for each part's rate."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from omnistvg_jax.core import user_code
from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.batch_stages import Stage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import OptimizerConfig, Recipe

# Arrays by the name that checkpoints give them: Adam's "moment1" and "moment2", or "optimizer" for
# the state of Muon or of a user's optimiser.
OptimizerState = dict[str, Params]
_EMA_BATCH_SIZE = 32  # The batch size to which `ema_decay` refers.
_SCALING_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}
_MUON_RMS = 0.2  # The size of Muon's update that matches AdamW's, so that both take the same rates.
_MUON_MIN_SIDE = 8  # A narrower matrix is an output head or reads coordinates, and is left to Adam.


def part_of(path: str) -> str:
    """Returns the top-level submodule, such as "encoder", that a parameter belongs to."""
    return path.partition("/")[0]


def by_part(params: Params) -> dict[str, Params]:
    parts: dict[str, Params] = collections.defaultdict(dict)
    for path, value in params.items():
        parts[part_of(path)][path] = value
    return dict(parts)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    steps: int  # If the batch grows, this and the warm-up count steps of the first batch size.
    batch_size: int
    # Muon, or `config.code.optimizer`. It maps a learning rate to the optimiser of one part.
    factory: Callable[[Any], optax.GradientTransformation] | None = None
    rate_factor: jax.Array | None = None  # Replaces the config's, as an input of the program.
    # `batch_size` over the run's first. Step n is then at `growth * n + offset` in the schedule.
    growth: int = 1
    offset: int = 0

    @classmethod
    def from_recipe(cls, recipe: Recipe, steps: int, batch_size: int) -> Self:
        config = recipe.optimizer
        if factory := user_code.bind(recipe, "optimizer"):
            if config.name != "adamw":
                raise UserError(f"optimizer.name={config.name} is not used beside code.optimizer.")
            defaults = OptimizerConfig.defaults()
            for name in ("beta1", "beta2", "scaled_betas"):
                if getattr(config, name) != defaults[name]:
                    raise UserError(
                        f"optimizer.{name} is not used beside code.optimizer. Give that optimiser "
                        "its arguments in config.options.optimizer."
                    )
            if user_code.accepts(factory, "weight_decay"):
                factory.keywords.setdefault("weight_decay", config.weight_decay)
            elif config.weight_decay:
                raise UserError(
                    "config.code.optimizer has no argument `weight_decay`. Give it one, or set "
                    "config.optimizer.weight_decay to 0."
                )
            if not isinstance(made := factory(1.0), optax.GradientTransformation):
                raise UserError(
                    "config.code.optimizer must map a learning rate to an Optax optimiser, not to "
                    f"{made!r:.60}."
                )
        optimizer = cls(config, steps, batch_size, factory)
        if config.name == "muon":
            return dataclasses.replace(optimizer, factory=optimizer._muon)
        return optimizer

    def for_stage(self, stage: Stage) -> Self:
        """Follows the schedule by the examples seen. The betas stay, as Adam's correction needs."""
        first = self._first_batch_size
        growth, offset = stage.batch_size // first, stage.examples_after(0) // first
        return dataclasses.replace(self, batch_size=stage.batch_size, growth=growth, offset=offset)

    @property
    def betas(self) -> tuple[float, float]:
        """A scaled beta averages over as many examples as it does at the base batch size."""
        config, ratio = self.config, self._batch_ratio
        return (
            config.beta1 ** (ratio if config.scaled_betas == "both" else 1),
            config.beta2 ** (ratio if config.scaled_betas != "none" else 1),
        )

    @property
    def warmup_steps(self) -> float:
        config = self.config
        unscaled = config.warmup_examples / self._first_batch_size or config.warmup * self.steps
        return unscaled * self._batch_ratio ** _SCALING_POWERS[config.warmup_scaling]

    def learning_rate(self, part: str, step: jax.Array) -> jax.Array:
        """Warms up linearly, follows the schedule and cools down linearly. `step` counts from 0."""
        config, cooldown_steps = self.config, self.config.cooldown * self.steps
        step = self.growth * step + self.offset
        scale = (self.growth * self._batch_ratio) ** _SCALING_POWERS[config.scaling]
        peak = scale * config.part_rates.get(part, config.learning_rate)
        factor = config.rate_factor if self.rate_factor is None else self.rate_factor
        warmup = optax.linear_schedule(1 / (self.warmup_steps + 1), 1.0, self.warmup_steps)
        cooldown = optax.linear_schedule(1.0, 0.0, cooldown_steps, self.steps - cooldown_steps)
        return jnp.asarray(warmup(step) * self._decay(part, peak)(step) * cooldown(step) * factor)

    def init(self, params: Params) -> OptimizerState:
        """Returns the state at step 0. Adam's is in NumPy, so that nothing is compiled for it."""
        if self.factory:
            return {"optimizer": _flatten(self._init_parts(params))}
        zeros = {
            path: np.broadcast_to(np.zeros((), x.dtype), x.shape) for path, x in params.items()
        }
        return {"moment1": zeros, "moment2": zeros}

    def shapes(self, params: Params) -> OptimizerState:
        if self.factory:
            return jax.eval_shape(self.init, params)
        return {"moment1": params, "moment2": params}

    def update(
        self,
        params: Params,
        gradients: Params,
        state: OptimizerState,
        step: jax.Array,
        norm: jax.Array,
    ) -> tuple[Params, OptimizerState]:
        """Returns the new parameters and state, or the old ones if `norm` is not finite."""

        def apply() -> tuple[Params, OptimizerState]:
            clipped = optax.tree.scale(jnp.minimum(1, self.config.clip_norm / norm), gradients)
            transform = self._factory_updates if self.factory else self._adam_updates
            updates, new_state = transform(params, clipped, state, step)
            return optax.apply_updates(params, updates), new_state

        # Selecting between the two results with `where` would not update the arrays in place.
        return jax.lax.cond(jnp.isfinite(norm), apply, lambda: (params, state))

    def ema_step_size(self, step: jax.Array) -> jax.Array:
        """Returns 1 - decay. The decay warms up, and spans as many videos at any batch size."""
        decay = self.config.ema_decay ** (self.batch_size / _EMA_BATCH_SIZE)
        return 1 - jnp.minimum(decay, (1 + step) / (10 + step))

    @property
    def _first_batch_size(self) -> int:
        return self.batch_size // self.growth

    @property
    def _batch_ratio(self) -> float:
        return self._first_batch_size / self.config.base_batch_size

    def _muon(self, learning_rate: Any) -> optax.GradientTransformation:
        (beta1, beta2), weight_decay = self.betas, self.config.weight_decay
        return optax.contrib.muon(
            learning_rate,
            beta=beta1,
            weight_decay=weight_decay,
            adam_b1=beta1,
            adam_b2=beta2,
            adam_weight_decay=weight_decay,
            muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, _muon_axes),
            consistent_rms=_MUON_RMS,
        )

    def _decay(self, part: str, peak: float) -> optax.Schedule:
        config, start = self.config, self.warmup_steps
        if config.schedule == "constant" or start >= self.steps:
            return optax.constant_schedule(peak)
        if config.schedule == "cosine":
            cosine = optax.cosine_decay_schedule(peak, self.steps - start)
            return lambda step: cosine(jnp.maximum(step - start, 0))
        if config.schedule == "inverse_sqrt":
            return lambda step: peak * jnp.sqrt((start + 1) / (jnp.maximum(step, start) + 1))
        if matches(part, config.linear_parts):
            return optax.linear_schedule(peak, 0.0, self.steps - start, start)
        drops = {n * config.drop_after * self.steps: 0.1 for n in range(1, config.drops + 1)}
        return optax.piecewise_constant_schedule(peak, drops)

    def _adam_updates(
        self, params: Params, gradients: Params, state: OptimizerState, step: jax.Array
    ) -> tuple[Params, OptimizerState]:
        config, parts = self.config, {path: part_of(path) for path in params}
        # Biases and normalisation scales are too small for LAMB's trust ratio to let them move.
        layerwise = {path: config.name == "lamb" and x.ndim > 1 for path, x in params.items()}
        rates = {part: optax.scale(-self.learning_rate(part, step)) for part in by_part(params)}
        optimizer = optax.chain(
            optax.scale_by_adam(*self.betas),
            optax.add_decayed_weights(config.weight_decay),
            optax.masked(optax.scale_by_trust_ratio(min_norm=1.0), layerwise),
            optax.partition(rates, parts),
        )
        # Only Adam has state. Checkpoints store its moments, and not Optax's own structure.
        adam = optax.ScaleByAdamState(step, state["moment1"], state["moment2"])
        chained = optax.tree.set(optimizer.init(params), ScaleByAdamState=adam)
        updates, chained = optimizer.update(gradients, chained, params)
        adam = optax.tree.get(chained, "ScaleByAdamState")
        return updates, {"moment1": adam.mu, "moment2": adam.nu}

    def _init_parts(self, params: Params) -> dict[str, optax.OptState]:
        assert self.factory
        return {part: self.factory(1.0).init(own) for part, own in by_part(params).items()}

    def _factory_updates(
        self, params: Params, gradients: Params, state: OptimizerState, step: jax.Array
    ) -> tuple[Params, OptimizerState]:
        assert self.factory
        structure, updates = jax.eval_shape(self._init_parts, params), Params()
        states = jax.tree.map_with_path(lambda path, _: state["optimizer"][_name(path)], structure)
        for part, own in by_part(params).items():
            optimizer = self.factory(self.learning_rate(part, step))
            new, states[part] = optimizer.update({p: gradients[p] for p in own}, states[part], own)
            updates |= new
        return updates, {"optimizer": _flatten(states)}


_name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")


def _muon_axes(path: Any, x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
    """Returns how a dense or convolutional kernel is a matrix, and None for what Adam trains."""
    is_kernel = _name(path).endswith("kernel") and x.ndim > 1
    if not is_kernel or min(math.prod(x.shape[:-1]), x.shape[-1]) < _MUON_MIN_SIDE:
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)


def _flatten(tree: Any) -> Params:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
