"""`:open`'s objective. It judges the engine's logits and boxes with the corrections added."""

import functools

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.core.arrays import Batch, Gather
from omnistvg_jax.core.typed import Record, Weight
from omnistvg_jax.networks.attention import MASKED_LOGIT
from omnistvg_jax.networks.losses import spans
from omnistvg_jax.networks.structs import Corrections
from omnistvg_jax.ops import boxes
from omnistvg_jax.ops.matching import Matcher

_FOUND = 0.3  # The IoU below which a tube is not its object's, though no other is nearer.
_PREFERENCE = 0.05  # In IoU. Of two tubes that fit alike, the likelier one is matched.
_SHARPNESS = 10.0
_OVERRULED = 2.0  # The logit that is asked for where the engine is wrong.


class CorrectionLoss(Record):
    """The fields are those of `config.loss`; docs/open.md explains them."""

    presence_weight: Weight
    choice_weight: Weight
    giou_weight: Weight
    inside_weight: Weight

    def __call__(
        self, outputs: Corrections, batch: Batch, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Returns the weighted terms, [B] each."""
        inputs, targets = batch.inputs, batch.targets
        during = spans.inside_span(targets.span, inputs.frame_mask)[..., None]
        offered, labelled = inputs.box_mask & during, targets.box_mask & during
        both = offered[..., None] & labelled[:, :, None]  # [B, T, Q, N]
        either = (offered[..., None] | labelled[:, :, None]).sum(1).clip(min=1)
        truth = boxes.to_xyxy(targets.boxes_cxcywh)[:, :, None]
        anchors = boxes.to_xyxy(inputs.boxes_cxcywh)[:, :, :, None]
        fit = jnp.where(both, boxes.iou(anchors, truth), 0).sum(1) / either  # [B, Q, N]

        def of_words(logits: jax.Array) -> jax.Array:
            return jnp.take_along_axis(logits, targets.classes[:, None], -1)

        presence = inputs.presence + outputs.presence
        likely = _PREFERENCE * jax.nn.sigmoid(of_words(presence))
        queries = matcher(-fit - likely, labelled.any(1))
        matched = (queries[:, None] == jnp.arange(fit.shape[1])[:, None]) & (fit > _FOUND)
        named = jax.nn.one_hot(targets.classes, presence.shape[-1])  # [B, N, L]
        judged = offered.any(1)[..., None] & targets.supervised_words[:, None]
        errors = _errors(inputs.presence, outputs.presence, matched @ named > 0)
        count = labelled.any(1).sum(-1).clip(min=1)

        moved = boxes.to_xyxy(boxes.apply_deltas(inputs.boxes_cxcywh, outputs.boxes))[:, :, :, None]
        pairs = both & matched[:, None]
        giou = jnp.where(pairs, 1 - boxes.generalized_iou(moved, truth), 0).sum((1, 2, 3))
        inside = spans.inside_loss(
            (inputs.inside + outputs.inside)[:, None],
            targets.span,
            inputs.frame_mask,
            outside_weight=1,
        )
        choice = _choice(of_words(inputs.choice + outputs.choice), fit, offered.any(1))
        return {
            "presence": self.presence_weight * errors.sum((1, 2), where=judged) / count,
            "choice": self.choice_weight * choice / count,
            "giou": self.giou_weight * giou / labelled.sum((1, 2)).clip(min=1),
            # A photograph would teach that the event is always on.
            "inside": self.inside_weight * inside * (inputs.frame_mask.sum(1) > 1),
        }


def _errors(prior: jax.Array, correction: jax.Array, truth: jax.Array) -> jax.Array:
    """Where the engine is right, the best correction is none.

    Asking for certainty there would have it learn the training videos by heart, and doubt the rest.
    """
    wanted = jnp.where(truth == (prior > 0), prior, jnp.where(truth, _OVERRULED, -_OVERRULED))
    entropy = functools.partial(optax.sigmoid_binary_cross_entropy, labels=jax.nn.sigmoid(wanted))
    return entropy(prior + correction) - entropy(wanted)


def _choice(logits: jax.Array, fit: jax.Array, offered: jax.Array) -> jax.Array:
    """Cross-entropy among the tubes, for each object's word. Those that fit it best are right."""
    chances = jax.nn.log_softmax(jnp.where(offered[..., None], logits, MASKED_LOGIT), 1)
    right = jax.nn.softmax(jnp.where(fit > _FOUND, _SHARPNESS * fit, MASKED_LOGIT), 1)
    return -jnp.where(fit > _FOUND, right * chances, 0).sum((1, 2))
