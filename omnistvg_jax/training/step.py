"""One update, whatever the task and however the devices share it."""

import collections

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.ops import dropout_keys
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.structs import Batch, Params
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.optimizer import Optimizer, part_of
from omnistvg_jax.training.state import TrainState

Scalars = dict[str, jax.Array]


def train_step(
    state: TrainState,
    frozen: Params,
    batch: Batch,
    *,
    task: Task,
    optimizer: Optimizer,
    matcher: Matcher,
    seed: int,
) -> tuple[TrainState, Scalars]:
    key = dropout_keys.for_step(seed, state.step)

    def objective(params: Params) -> tuple[jax.Array, Scalars]:
        terms = task.loss(params | frozen, batch, key, matcher)
        means = {f"loss/{name}": term.mean(where=batch.mask) for name, term in terms.items()}
        return jnp.stack(list(means.values())).sum(), means

    (loss, scalars), gradients = jax.value_and_grad(objective, has_aux=True)(state.params)
    with jax.named_scope("optimizer"):
        params, moments = optimizer.update(state.params, gradients, state.moments, state.step)
        ema = optimizer.average(state.ema, params, state.step)

    by_part = collections.defaultdict(list)
    for path, gradient in gradients.items():
        by_part[part_of(path)].append(gradient)
    scalars |= {f"gradient_norm/{part}": optax.tree.norm(g) for part, g in by_part.items()}
    scalars |= {"loss": loss, "learning_rate": optimizer.rate("", state.step)}
    return TrainState(state.step + 1, params, ema, moments), scalars
