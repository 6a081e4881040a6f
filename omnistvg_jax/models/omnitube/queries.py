"""What the decoders' queries start from: text-guided content (section 4.2), and anchors."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.layers.attention import MASKED_LOGIT
from omnistvg_jax.models.omnitube.encoder import Tokens
from omnistvg_jax.ops import cells
from omnistvg_jax.ops.vectors import masked_mean, unit
from omnistvg_jax.structs import Proposals

_ANCHOR_SIZE = 0.2


def _anchor_logits(centres: jax.Array) -> jax.Array:
    sizes = jnp.full_like(centres, _ANCHOR_SIZE)
    return jax.scipy.special.logit(jnp.concatenate([centres, sizes], axis=-1))


def pool_by_text(visual: Tokens, text: Tokens, frame_mask: jax.Array, top_m: int) -> jax.Array:
    """Returns [B, D]: the mean of the video's `top_m` tokens most like its mean text feature."""

    def flatten(tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        batch, *_, width = tokens.features.shape
        mask = frame_mask[:, :, None] & tokens.mask
        return tokens.features.reshape(batch, -1, width), mask.reshape(batch, -1)

    features, mask = flatten(visual)
    cosine = jnp.einsum("bsd,bd->bs", unit(features), unit(masked_mean(*flatten(text))))
    _, best = jax.lax.top_k(jnp.where(mask, cosine, -jnp.inf), min(top_m, mask.shape[1]))
    chosen = jnp.take_along_axis(features, best[..., None], axis=1)
    return masked_mean(chosen, jnp.take_along_axis(mask, best, axis=1)).astype(features.dtype)


class LearnedAnchors(nn.Module):
    """One box for each query, the same in every frame."""

    count: int

    @nn.compact
    def __call__(self) -> jax.Array:
        """Returns [Q, 4] as cxcywh."""

        def scatter(key: jax.Array) -> jax.Array:
            return _anchor_logits(jax.random.uniform(key, (self.count, 2), minval=0.1, maxval=0.9))

        return nn.sigmoid(self.param("logits", scatter))


class TextAnchors(nn.Module):
    """Each cell proposes a box. Queries start at the cells that score highest against the text."""

    count: int
    grid: tuple[int, int]

    @nn.compact
    def __call__(self, appearance: Tokens, text: Tokens) -> tuple[jax.Array, jax.Array, Proposals]:
        """Returns anchors [B, T, Q, 4], their cells' features [B, T, Q, D] and all proposals."""
        features = appearance.features
        batch, frames, _, width = features.shape
        looks = nn.Dense(width, name="cells")(features)
        words = nn.Dense(width, name="words")(text.features)
        similarity = jnp.einsum("btsd,btld->btsl", looks, words) / width**0.5
        similarity = jnp.where(text.mask[:, :, None], similarity, MASKED_LOGIT)
        # Few cells hold an object's centre, so the scores start low.
        bias = self.param("bias", nn.initializers.constant(-6.0), ())
        scores = nn.logsumexp(similarity, axis=-1) + bias
        offsets = nn.Dense(4, kernel_init=nn.initializers.zeros, name="boxes")(features)
        boxes = nn.sigmoid(_anchor_logits(cells.centres(*self.grid)) + offsets)

        def gather(indices: jax.Array) -> tuple[jax.Array, jax.Array]:
            take = functools.partial(jnp.take_along_axis, indices=indices[..., None], axis=2)
            return take(jax.lax.stop_gradient(boxes)), take(features)

        _, best = jax.lax.top_k(scores, self.count)
        ranked, look = jax.lax.stop_gradient(gather(best))
        order = follow_over_time(ranked[..., :2], look)
        shape = batch, frames, *self.grid
        proposals = Proposals(scores.reshape(shape), boxes.reshape(*shape, 4))
        return *gather(jnp.take_along_axis(best, order, axis=-1)), proposals


def follow_over_time(centres: jax.Array, features: jax.Array) -> jax.Array:
    """Orders each frame's cells so that one query follows one object.

    Cells come ranked by score, and ranks change from frame to frame, while the temporal block
    attends along a fixed query. So neighbouring frames are matched by place and look.

    Args:
        centres: [B, T, Q, 2].
        features: [B, T, Q, D].

    Returns:
        [B, T, Q], the cell of each query. A frame's order depends on earlier frames only.
    """
    batch, frames, count, _ = centres.shape
    first = jnp.broadcast_to(jnp.arange(count), (batch, 1, count))
    if frames == 1:
        return first
    look = unit(features)
    cost = jnp.linalg.norm(centres[:, :-1, :, None] - centres[:, 1:, None], axis=-1)
    cost -= jnp.einsum("btqd,btrd->btqr", look[:, :-1], look[:, 1:])

    def successors(matrix: jax.Array) -> jax.Array:
        rows, columns = optax.assignment.hungarian_algorithm(matrix)
        return jnp.zeros(count, first.dtype).at[rows].set(columns)

    steps = jax.vmap(jax.vmap(successors))(jnp.nan_to_num(cost))
    return jax.lax.associative_scan(
        lambda earlier, later: jnp.take_along_axis(later, earlier, axis=-1),
        jnp.concatenate([first, steps], axis=1),
        axis=1,
    )
