"""The loss of `omnitube:open`, on the zero-shot engine's outputs plus the learned residuals."""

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

_MIN_IOU = 0.3  # A candidate tube with a lower IoU does not count as a match.
_TIE_BREAK = 0.05  # In units of IoU. Among similar candidates, the more probable is matched.
_SHARPNESS = 10.0  # The inverse temperature that turns IoUs into soft labels.
_TARGET_LOGIT = 2.0  # The magnitude of the target logit where the engine is wrong.


class CorrectionLoss(Record):
    """The fields are those of `config.loss`; docs/configuration.md explains them."""

    presence_weight: Weight
    choice_weight: Weight
    giou_weight: Weight
    inside_weight: Weight

    def __call__(
        self, outputs: Corrections, batch: Batch, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Returns the weighted terms, [B] each."""
        inputs, targets = batch.inputs, batch.targets
        in_span = spans.inside_span(targets.span, inputs.frame_mask)[..., None]
        candidates, labelled = inputs.box_mask & in_span, targets.box_mask & in_span
        both = candidates[..., None] & labelled[:, :, None]  # [B, T, Q, N]
        either = (candidates[..., None] | labelled[:, :, None]).sum(1).clip(min=1)
        truth = boxes.to_xyxy(targets.boxes_cxcywh)[:, :, None]
        anchors = boxes.to_xyxy(inputs.boxes_cxcywh)[:, :, :, None]
        tube_iou = jnp.where(both, boxes.iou(anchors, truth), 0).sum(1) / either  # [B, Q, N]

        def at_target_words(logits: jax.Array) -> jax.Array:
            return jnp.take_along_axis(logits, targets.classes[:, None], -1)

        presence = inputs.presence + outputs.presence
        bonus = _TIE_BREAK * jax.nn.sigmoid(at_target_words(presence))
        queries = matcher(-tube_iou - bonus, labelled.any(1))
        matched = queries[:, None] == jnp.arange(tube_iou.shape[1])[:, None]
        matched &= tube_iou > _MIN_IOU
        named = jax.nn.one_hot(targets.classes, presence.shape[-1])  # [B, N, L]
        supervised = candidates.any(1)[..., None] & targets.supervised_words[:, None]
        errors = _presence_loss(inputs.presence, outputs.presence, matched @ named > 0)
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
        choice_logits = at_target_words(inputs.choice + outputs.choice)
        choice = _choice_loss(choice_logits, tube_iou, candidates.any(1))
        return {
            "presence": self.presence_weight * errors.sum((1, 2), where=supervised) / count,
            "choice": self.choice_weight * choice / count,
            "giou": self.giou_weight * giou / labelled.sum((1, 2)).clip(min=1),
            # A still image is always inside its span, so it says nothing about timing.
            "inside": self.inside_weight * inside * (inputs.frame_mask.sum(1) > 1),
        }


def _presence_loss(prior: jax.Array, correction: jax.Array, truth: jax.Array) -> jax.Array:
    """Returns a binary KL divergence that is zero for no correction where the engine is right.

    Hard labels would make the network memorise the training videos and reject all others.
    """
    target = jnp.where(truth == (prior > 0), prior, jnp.where(truth, _TARGET_LOGIT, -_TARGET_LOGIT))
    entropy = functools.partial(optax.sigmoid_binary_cross_entropy, labels=jax.nn.sigmoid(target))
    return entropy(prior + correction) - entropy(target)


def _choice_loss(logits: jax.Array, tube_iou: jax.Array, candidates: jax.Array) -> jax.Array:
    """Returns the cross-entropy over the tubes for each object's word, with labels from IoUs."""
    logits = jnp.where(candidates[..., None], logits, MASKED_LOGIT)
    labels = jax.nn.softmax(jnp.where(tube_iou > _MIN_IOU, _SHARPNESS * tube_iou, MASKED_LOGIT), 1)
    return -jnp.where(tube_iou > _MIN_IOU, labels * jax.nn.log_softmax(logits, 1), 0).sum((1, 2))
