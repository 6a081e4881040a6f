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
    terms: Scalars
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
        terms = {name: term.sum(where=real) / batch_size for name, term in by_video.items()}
        return jnp.stack(list(terms.values())).sum(), (terms, jnp.isfinite(sum(by_video.values())))

    gradients, (terms, finite) = jax.grad(objective, has_aux=True)(params)
    faulty = jax.nn.one_hot(jnp.where(finite, -1, batch.place), batch_size).sum(0)
    return Share(gradients, terms, faulty)


def update(state: TrainState, total: Share, *, optimizer: Optimizer) -> tuple[TrainState, Report]:
    """A step whose loss or gradient is not finite changes nothing but the step count."""
    by_part = collections.defaultdict(list)
    for path, gradient in total.gradients.items():
        by_part[part_of(path)].append(gradient)
    scalars = {f"loss/{name}": term for name, term in total.terms.items()}
    scalars |= {f"gradient_norm/{part}": optax.tree.norm(g) for part, g in by_part.items()}
    scalars["loss"] = jnp.stack(list(total.terms.values())).sum()
    scalars["learning_rate"] = optimizer.rate("", state.step)
    finite = jnp.isfinite(jnp.stack(list(scalars.values()))).all()

    params, moments = optimizer.update(state.params, total.gradients, state.moments, state.step)
    new = TrainState(state.step, params, optimizer.average(state.ema, params, state.step), moments)
    kept = optax.tree.where(finite, new, state)
    return kept.replace(step=state.step + 1), Report(scalars, finite, total.faulty)
