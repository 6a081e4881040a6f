"""The loss of `omnitube:open`, on the zero-shot engine's outputs plus the learned residuals."""

import functools

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.core.arrays import Batch, Gather
from omnistvg_jax.core.typed import Record, Weight
from omnistvg_jax.networks.attention import MASKED_LOGIT
from omnistvg_jax.networks.losses import spans
from omnistvg_jax.networks.structs import CandidateInputs, Corrections
from omnistvg_jax.ops import boxes
from omnistvg_jax.ops.matching import Matcher

_MIN_IOU = 0.3  # A candidate tube with a lower IoU does not count as a match.
_TIE_BREAK = 0.05  # In units of IoU. Among similar candidates, the more probable is matched.
_SHARPNESS = 10.0  # The inverse temperature that turns IoUs into soft labels.
_TARGET_LOGIT = 2.0  # The magnitude of the target logit where the engine is wrong.
# The least log odds for a true sentence, and the most for an absent one. A sentence is "not found"
# only well below even odds, so they are not symmetrical.
_TRUE_LOGIT, _ABSENT_LOGIT = 2.0, -4.0


class CorrectionLoss(Record):
    """The fields are those of `config.loss`; docs/configuration.md explains them."""

    presence_weight: Weight
    choice_weight: Weight
    giou_weight: Weight
    inside_weight: Weight
    chance_weight: Weight = 1.0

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
        is_true = targets.span[:, 0] <= targets.span[:, 1]
        terms = {
            "presence": self.presence_weight * errors.sum((1, 2), where=supervised) / count,
            "choice": self.choice_weight * choice / count,
            "giou": self.giou_weight * giou / labelled.sum((1, 2)).clip(min=1),
            # Neither a still image nor an absent sentence says anything about timing.
            "inside": self.inside_weight * inside * (is_true & (inputs.frame_mask.sum(1) > 1)),
        }
        if outputs.chance is not None:
            chance = _chance_loss(inputs, outputs.chance, inputs.inside + outputs.inside, is_true)
            terms["chance"] = self.chance_weight * chance
        return terms


def _chance_loss(
    inputs: CandidateInputs, correction: jax.Array, inside: jax.Array, is_true: jax.Array
) -> jax.Array:
    """Judges the chance in the predicted span, as decoding does, since an absent one has no other.

    As for presence, the loss is zero for no correction where the engine is clearly right.
    """
    mask, prior = inputs.frame_mask, inputs.chance
    highest = inside.max(1, where=mask, initial=MASKED_LOGIT, keepdims=True)
    lowest = inside.min(1, where=mask, initial=-MASKED_LOGIT, keepdims=True)
    in_span = mask & (inside >= jnp.where(highest > 0, 0, (highest + lowest) / 2))
    change = correction.sum(1, where=in_span) / in_span.sum(1).clip(min=1)
    target = jnp.where(is_true, prior.clip(min=_TRUE_LOGIT), prior.clip(max=_ABSENT_LOGIT))
    return jnp.where(inputs.has_chance, _divergence(target, prior + change), 0)


def _divergence(target: jax.Array, logits: jax.Array) -> jax.Array:
    """Returns the KL divergence between two binary distributions that are given as logits."""
    entropy = functools.partial(optax.sigmoid_binary_cross_entropy, labels=jax.nn.sigmoid(target))
    return entropy(logits) - entropy(target)


def _presence_loss(prior: jax.Array, correction: jax.Array, truth: jax.Array) -> jax.Array:
    """Returns a binary KL divergence that is zero for no correction where the engine is right.

    Hard labels would make the network memorise the training videos and reject all others.
    """
    target = jnp.where(truth == (prior > 0), prior, jnp.where(truth, _TARGET_LOGIT, -_TARGET_LOGIT))
    return _divergence(target, prior + correction)


def _choice_loss(logits: jax.Array, tube_iou: jax.Array, candidates: jax.Array) -> jax.Array:
    """Returns the cross-entropy over the tubes for each object's word, with labels from IoUs."""
    logits = jnp.where(candidates[..., None], logits, MASKED_LOGIT)
    labels = jax.nn.softmax(jnp.where(tube_iou > _MIN_IOU, _SHARPNESS * tube_iou, MASKED_LOGIT), 1)
    return -jnp.where(tube_iou > _MIN_IOU, labels * jax.nn.log_softmax(logits, 1), 0).sum((1, 2))
