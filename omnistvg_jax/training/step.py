"""The one loss and the one update, whatever the model and however the devices share them."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import struct

from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.models import mutable
from omnistvg_jax.models.base import Model
from omnistvg_jax.ops import dropout_keys
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.training.optimizer import Optimizer, part_of
from omnistvg_jax.training.state import TrainState

Scalars = dict[str, jax.Array]
Gathered = list[jax.Array]  # [global batch, ...] for each call of a loss's `gather`.


class PartialGradients(struct.PyTreeNode):
    """What some of a step's videos contribute. Adding the shares gives the whole step."""

    gradients: Params
    terms: Scalars  # With their sum, "loss".
    nonfinite: jax.Array  # [global batch] 1 for a video whose loss is not finite.
    gathered_gradients: Gathered  # The gradients of the arrays that were collected beforehand.


class StepMetrics(struct.PyTreeNode):
    scalars: Scalars
    applied: jax.Array
    nonfinite: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean loss over all `batch_size` videos of a step, as far as `batch` contributes to it.

    Each method's results add up, over the devices and the microbatches, to those of the step.

    A loss that compares videos with each other needs them all. If they come in several
    microbatches, `collect` first finds what the loss gathers, `differentiate` treats that as an
    input, and `pull_back` carries its gradient on to the parameters (GradCache, Gao et al. 2021).
    """

    model: Model
    matcher: Matcher
    gather: Gather  # Over the devices.
    batch_size: int
    frozen: Params
    step: jax.Array
    seed: jax.Array
    batch: Batch

    def gradients(self, params: Params, collected: Gathered) -> PartialGradients:
        place, size = self.batch.index, self.batch_size

        def loss(params: Params, offsets: Gathered) -> tuple[jax.Array, tuple[Scalars, jax.Array]]:
            waiting = zip(collected, offsets, strict=True)

            def recall(own: jax.Array) -> jax.Array:
                whole, offset = next(waiting)
                return (whole + offset if _is_real(own) else whole).astype(own.dtype)

            by_video = self._terms(params, recall if collected else self.gather)
            terms = {f"loss/{name}": x.sum(where=place >= 0) / size for name, x in by_video.items()}
            terms["loss"] = jnp.stack(list(terms.values())).sum()
            return terms["loss"], (terms, jnp.isfinite(sum(by_video.values())))

        offsets = [jnp.zeros(x.shape) for x in collected]
        (gradients, others), (terms, finite) = jax.grad(loss, (0, 1), has_aux=True)(params, offsets)
        faulty = jax.nn.one_hot(jnp.where(finite, -1, place), size).sum(0)
        return PartialGradients(gradients, terms, faulty, others)

    def gather_features(self, params: Params, _: Gathered) -> Gathered:
        """The other videos' rows are zeros. XLA drops all work that these do not need."""
        collected: Gathered = []
        rows = jnp.where(self.batch.index < 0, self.batch_size, self.batch.index)

        def keep(own: jax.Array) -> jax.Array:
            dtype = jnp.float32 if _is_real(own) else jnp.int32
            whole = jnp.zeros((self.batch_size, *own.shape[1:]), dtype)
            collected.append(whole.at[rows].set(own.astype(dtype), mode="drop"))
            return collected[-1].astype(own.dtype)

        self._terms(params, keep)
        return collected

    def backpropagate_gathered(self, params: Params, of_gathered: Gathered) -> Params:
        def product(params: Params) -> jax.Array:
            pairs = zip(self.gather_features(params, []), of_gathered, strict=True)
            return jnp.stack([(x * gradient).sum() for x, gradient in pairs]).sum()

        return jax.grad(product)(params)

    def _terms(self, params: Params, gather: Gather) -> Scalars:
        key = jax.random.fold_in(dropout_keys.for_step(self.seed, self.step), self.batch_size - 1)
        key = dropout_keys.for_videos(key, self.batch.index)

        def without_padding(own: jax.Array) -> jax.Array:
            real = (self.batch.index >= 0).reshape(-1, *[1] * (own.ndim - 1))
            return gather(jnp.where(real, own, jnp.zeros_like(own)))

        with mutable.collecting(len(self.batch.index)) as more:
            arguments = self.batch, key, self.matcher, without_padding
            return self.model.loss(params | self.frozen, *arguments) | more


def _is_real(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def update(
    state: TrainState, gradients: Params, loss: jax.Array, *, optimizer: Optimizer
) -> tuple[TrainState, Scalars, jax.Array]:
    """Also tells whether the loss and gradients were finite. If not, only the step count moves."""
    by_part = collections.defaultdict(list)
    for path, gradient in gradients.items():
        by_part[part_of(path)].append(gradient)
    norms = {f"gradient_norm/{part}": optax.tree.norm(own) for part, own in by_part.items()}
    norm, step = jnp.where(jnp.isfinite(loss), optax.tree.norm(norms), jnp.nan), state.step
    params, moments = optimizer.update(state.params, gradients, state.moments, step, norm)
    finite = jnp.isfinite(norm)
    ema = optax.incremental_update(params, state.ema, finite * optimizer.ema_step_size(step))
    scalars = norms | {"learning_rate": optimizer.learning_rate("", step)}
    return TrainState(step + 1, params, ema, moments), scalars, finite
