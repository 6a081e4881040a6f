"""The one loss and the one update, whatever the model and however the devices share them."""

import collections

import jax
import jax.numpy as jnp
import optax
from flax import struct

from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.models.base import Model
from omnistvg_jax.ops import dropout_keys
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.training.optimizer import Optimizer, part_of
from omnistvg_jax.training.state import TrainState

Scalars = dict[str, jax.Array]


class Share(struct.PyTreeNode):
    """What some of a step's videos contribute. Adding the shares gives the whole step."""

    gradients: Params
    terms: Scalars  # With their sum, "loss".
    faulty: jax.Array  # [global batch] 1 for a video whose loss is not finite.


class Report(struct.PyTreeNode):
    scalars: Scalars
    applied: jax.Array
    faulty: jax.Array


def differentiate(
    params: Params,
    frozen: Params,
    step: jax.Array,
    seed: jax.Array,
    batch: Batch,
    *,
    model: Model,
    matcher: Matcher,
    batch_size: int,
    gather: Gather = lambda videos: videos,
) -> Share:
    """Returns these videos' share of the mean over all `batch_size` videos of the step."""
    key = jax.random.fold_in(dropout_keys.for_step(seed, step), batch.place.max())
    real = batch.place >= 0

    def objective(params: Params) -> tuple[jax.Array, tuple[Scalars, jax.Array]]:
        by_video = model.loss(params | frozen, batch, key, matcher, gather)
        terms = {f"loss/{name}": x.sum(where=real) / batch_size for name, x in by_video.items()}
        terms["loss"] = jnp.stack(list(terms.values())).sum()
        return terms["loss"], (terms, jnp.isfinite(sum(by_video.values())))

    gradients, (terms, finite) = jax.grad(objective, has_aux=True)(params)
    faulty = jax.nn.one_hot(jnp.where(finite, -1, batch.place), batch_size).sum(0)
    return Share(gradients, terms, faulty)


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
    ema = optax.incremental_update(params, state.ema, finite * optimizer.averaging(step))
    scalars = norms | {"learning_rate": optimizer.rate("", step)}
    return TrainState(step + 1, params, ema, moments), scalars, finite
