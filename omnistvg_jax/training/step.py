"""The gradients and the update of a training step, for any model. `parallel.py` compiles them."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import struct

from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.models import variables
from omnistvg_jax.models.base import Model
from omnistvg_jax.ops import dropout_keys
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.training.optimizer import Optimizer, by_part
from omnistvg_jax.training.state import TrainState

Scalars = dict[str, jax.Array]
Gathered = list[jax.Array]  # [global batch, ...] for each call that a loss makes to `gather`.


class PartialGradients(struct.PyTreeNode):
    """One microbatch's part of a step. The sum over microbatches and devices is the whole step."""

    gradients: Params
    terms: Scalars  # The loss terms, their sum as "loss", and any sown metrics.
    nonfinite: jax.Array  # [global batch] 1 for a video whose loss is not finite.
    gathered_gradients: Gathered  # With respect to the features from `gather_features`.
    videos: jax.Array  # The number of videos, without padding.
    model_state: Params  # The new values, times `videos`.


class StepMetrics(struct.PyTreeNode):
    scalars: Scalars
    applied: jax.Array  # False if the loss or a gradient was not finite.
    nonfinite: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean loss over all `batch_size` videos of a step, as far as `batch` contributes to it.

    A contrastive loss needs features of the whole batch. With gradient accumulation, we follow
    GradCache (Gao et al., 2021): `gather_features` computes them for all microbatches first,
    `gradients` treats them as an input, and `backpropagate_gathered` carries their gradient on to
    the parameters. Every other step needs only `gradients`.
    """

    model: Model
    matcher: Matcher
    gather: Gather  # Over the devices.
    batch_size: int
    train: bool  # False for the validation loss, which is without dropout.
    frozen: Params
    step: jax.Array
    seed: jax.Array
    batch: Batch

    def gradients(self, params: Params, gathered: Gathered) -> PartialGradients:
        index, size = self.batch.index, self.batch_size

        def loss(params: Params, offsets: Gathered) -> tuple[jax.Array, tuple]:
            # The gradient with respect to a zero offset is that of the feature it is added to.
            pairs = zip(gathered, offsets, strict=True)
            gather = self.gather_from([x + offset if _is_float(x) else x for x, offset in pairs])
            per_video, recorded = self.loss_terms(params, gather)
            terms, finite = self._means(per_video, recorded), jnp.isfinite(sum(per_video.values()))
            return terms["loss"], (terms, finite, recorded.state)

        offsets = [jnp.zeros(x.shape) for x in gathered]
        gradients, (terms, finite, state) = jax.grad(loss, (0, 1), has_aux=True)(params, offsets)
        nonfinite = jax.nn.one_hot(jnp.where(finite, -1, index), size).sum(0)
        videos = (index >= 0).sum(dtype=jnp.float32)
        state = {path: videos * value for path, value in state.items()}
        return PartialGradients(gradients[0], terms, nonfinite, gradients[1], videos, state)

    def losses(self, params: Params, gathered: Gathered) -> Scalars:
        """Returns `PartialGradients.terms` without computing the gradients."""
        return self._means(*self.loss_terms(params, self.gather_from(gathered)))

    def gather_from(self, gathered: Gathered) -> Gather:
        """Returns the `gather` for one evaluation of the loss, which reads `gathered` if given."""
        remaining = iter(gathered)
        return (lambda local: next(remaining).astype(local.dtype)) if gathered else self.gather

    def gather_features(self, params: Params, _: Gathered) -> Gathered:
        """Returns what the loss gathers, with zeros in the rows of other microbatches' videos."""
        gathered: Gathered = []
        rows = jnp.where(self.batch.index < 0, self.batch_size, self.batch.index)

        def record(local: jax.Array) -> jax.Array:
            dtype = jnp.float32 if _is_float(local) else jnp.int32
            zeros = jnp.zeros((self.batch_size, *local.shape[1:]), dtype)
            gathered.append(zeros.at[rows].set(local.astype(dtype), mode="drop"))
            return gathered[-1].astype(local.dtype)

        self.loss_terms(params, record)  # XLA removes all work that `gathered` does not need.
        return gathered

    def backpropagate_gathered(self, params: Params, gathered_gradients: Gathered) -> Params:
        def inner_product(params: Params) -> jax.Array:
            pairs = zip(self.gather_features(params, []), gathered_gradients, strict=True)
            return jnp.stack([(x * gradient).sum() for x, gradient in pairs]).sum()

        return jax.grad(inner_product)(params)

    def loss_terms(self, params: Params, gather: Gather) -> tuple[Scalars, variables.Recording]:
        """Returns the terms, [B] each, and what else the forward pass gave."""
        # Any constant would do in place of `batch_size - 1`; this one keeps stored runs' masks.
        key = jax.random.fold_in(dropout_keys.for_step(self.seed, self.step), self.batch_size - 1)
        key = dropout_keys.for_videos(key, self.batch.index)

        def gather_real(local: jax.Array) -> jax.Array:
            is_real = (self.batch.index >= 0).reshape(-1, *[1] * (local.ndim - 1))
            return gather(jnp.where(is_real, local, jnp.zeros_like(local)))

        batch = self.batch.replace(step=self.step)
        with variables.recording(train=self.train) as recorded:
            terms = self.model.loss(params | self.frozen, batch, key, self.matcher, gather_real)
        return terms | recorded.losses(len(batch.index)), recorded

    def _means(self, terms: Scalars, recorded: variables.Recording) -> Scalars:
        def mean(values: jax.Array) -> jax.Array:
            return values.sum(where=self.batch.index >= 0) / self.batch_size

        means = {f"loss/{name}": mean(x) for name, x in terms.items()}
        means["loss"] = jnp.stack(list(means.values())).sum()
        metrics = recorded.metrics(len(self.batch.index))
        return means | {f"metrics/{name}": mean(x) for name, x in metrics.items()}


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def update(
    state: TrainState,
    gradients: Params,
    loss: jax.Array,
    rate_factor: jax.Array | None = None,
    *,
    optimizer: Optimizer,
) -> tuple[TrainState, Scalars, jax.Array]:
    """Also tells whether the loss and gradients were finite. If not, only the step count moves."""
    optimizer = dataclasses.replace(optimizer, rate_factor=rate_factor)
    norms, step = gradient_norms(gradients), state.step
    norm = jnp.where(jnp.isfinite(loss), norms["gradient_norm"], jnp.nan)
    params, moments = optimizer.update(state.params, gradients, state.optimizer, step, norm)
    finite = jnp.isfinite(norm)
    ema = optax.incremental_update(params, state.ema, finite * optimizer.ema_step_size(step))
    scalars = norms | {"clipped": jnp.float32(norm > optimizer.config.clip_norm)}
    scalars["learning_rate"] = optimizer.learning_rate("", step)
    for part in by_part(params):
        if part in (*optimizer.config.part_rates, *optimizer.config.linear_parts):
            scalars[f"learning_rate/{part}"] = optimizer.learning_rate(part, step)
    return TrainState(step + 1, params, ema, moments), scalars, finite


def gradient_norms(gradients: Params) -> Scalars:
    """Returns the norm of each part's gradient and of the whole, before clipping."""
    norms = {f"gradient_norm/{part}": optax.tree.norm(x) for part, x in by_part(gradients).items()}
    return norms | {"gradient_norm": optax.tree.norm(norms)}


def update_model_state(old: Params, sums: Params, videos: jax.Array, applied: jax.Array) -> Params:
    """Averages the new values over the step's videos. A step that was not applied keeps the old."""
    means = {path: total / videos for path, total in sums.items()}
    return {
        path: jnp.where(applied, x, old[path]).astype(old[path].dtype) for path, x in means.items()
    }
