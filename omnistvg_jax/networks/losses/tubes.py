"""OmniTube's loss (paper, section 4.4 and appendix E)."""

from typing import Literal, cast

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.core.arrays import Batch, Gather
from omnistvg_jax.core.typed import Positive, Record, Weight
from omnistvg_jax.networks.losses import spans
from omnistvg_jax.networks.losses.regions import RegionLoss
from omnistvg_jax.networks.structs import Proposals, TubeOutputs, TubeTargets
from omnistvg_jax.ops import boxes, cells
from omnistvg_jax.ops.matching import Matcher


class TubeLoss(Record):
    """The fields are those of `config.loss`; docs/configuration.md explains them."""

    giou_weight: Weight
    l1_weight: Weight
    class_weight: Weight
    boundary_weight: Weight
    inside_weight: Weight
    cell_weight: Weight
    smooth_l1_beta: Weight
    class_loss: Literal["sigmoid", "softmax"]
    no_object_weight: Weight
    boundary_sigma: Positive
    boundary_kl: Literal["forward", "reverse"]
    outside_weight: Weight
    matching: Literal["frame", "tube"]
    giou_cost: Weight
    l1_cost: Weight
    class_cost: Weight
    regions: RegionLoss | None = None  # For a network with the region-guided decoder.

    def __call__(
        self, outputs: TubeOutputs, batch: Batch, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Returns the weighted terms, [B] each. A video is normalised by its own boxes."""
        targets, frame_mask = batch.targets, batch.inputs.frame_mask
        # Nothing is annotated outside the span, so boxes and classes have no loss there.
        inside = spans.inside_span(targets.span, frame_mask)
        box_mask = targets.box_mask & inside[..., None]
        targets = targets.replace(
            box_mask=box_mask,
            boxes_cxcywh=jnp.where(box_mask[..., None], targets.boxes_cxcywh, 0.5),
            classes=jnp.where(box_mask.any(1), targets.classes, 0),
        )
        queries = self._match(outputs, targets, matcher)
        giou, l1 = self._box_losses(outputs.boxes_cxcywh, targets, queries)
        classes = self._class_loss(outputs.class_logits, targets, queries, inside)
        count = jnp.maximum(box_mask.sum((1, 2)), 1)
        terms = {
            "giou": self.giou_weight * giou / count,
            "l1": self.l1_weight * l1 / count,
            "class": self.class_weight * classes / count,
        }
        if outputs.regions is None:
            terms["boundary"] = self.boundary_weight * spans.boundary_loss(
                cast(jax.Array, outputs.boundary_logits),
                targets.span,
                frame_mask,
                sigma=self.boundary_sigma,
                reverse=self.boundary_kl == "reverse",
            )
        else:
            length = jnp.maximum(frame_mask.sum(1, keepdims=True), 1)
            span = boxes.to_cxcywh((targets.span + jnp.arange(2)) / length)[:, None]
            terms |= cast(RegionLoss, self.regions)(
                outputs.regions, span, frame_mask[:, :1], matcher
            )
        if self.inside_weight:
            terms["inside"] = self.inside_weight * spans.inside_loss(
                outputs.inside_logits, targets.span, frame_mask, outside_weight=self.outside_weight
            )
        if outputs.proposals is not None:
            score, box = self._proposal_losses(outputs.proposals, targets, inside)
            terms["cell"], terms["cell_box"] = self.cell_weight * score / count, box / count
        return terms

    def _match(self, outputs: TubeOutputs, targets: TubeTargets, matcher: Matcher) -> jax.Array:
        """Returns [B, K, T, N]: each annotated box's query, or -1."""
        predicted = outputs.boxes_cxcywh[..., None, :]
        truth = targets.boxes_cxcywh[:, None, :, None]
        probabilities = class_probabilities(outputs.class_logits, self.class_loss)
        right_class = jnp.take_along_axis(probabilities, targets.classes[:, None, None, None], -1)
        cost = (
            self.l1_cost * jnp.abs(predicted - truth).sum(-1)
            - self.giou_cost * boxes.generalized_iou(boxes.to_xyxy(predicted), boxes.to_xyxy(truth))
            - self.class_cost * right_class
        )
        mask = jnp.broadcast_to(targets.box_mask[:, None], (*cost.shape[:3], cost.shape[-1]))
        if self.matching == "frame":
            return matcher(cost, mask)
        whole_tube = jnp.where(mask[..., None, :], cost, 0).sum(2)
        return jnp.where(mask, matcher(whole_tube, mask.any(2))[:, :, None], -1)

    def _box_losses(
        self, predicted: jax.Array, targets: TubeTargets, queries: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        matched = (queries >= 0)[..., None]
        predicted = jnp.take_along_axis(predicted, queries.clip(min=0)[..., None], axis=3)
        predicted, truth = jnp.where(matched, predicted, 0.5), targets.boxes_cxcywh[:, None]
        giou = 1 - boxes.generalized_iou(boxes.to_xyxy(predicted), boxes.to_xyxy(truth))
        l1 = jnp.abs(predicted - truth)
        if beta := self.smooth_l1_beta:
            l1 = optax.huber_loss(predicted - truth, delta=beta) / beta
        return (giou * matched[..., 0]).sum((1, 2, 3)), (l1 * matched).sum((1, 2, 3, 4))

    def _proposal_losses(
        self, proposals: Proposals, targets: TubeTargets, inside: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The cell nearest an object's centre should score high and propose the object's box."""
        batch, frames, rows, columns = proposals.logits.shape
        nearest = cells.nearest(targets.boxes_cxcywh[..., :2], rows, columns)
        nearest = jnp.where(targets.box_mask, nearest, -1)
        logits = jnp.where(inside[..., None], proposals.logits.reshape(batch, frames, -1), 0)
        labels = jax.nn.one_hot(nearest, rows * columns).max(2)
        score = (optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1) * inside).sum(1)
        proposed = proposals.boxes_cxcywh.reshape(batch, 1, frames, -1, 4)
        giou, l1 = self._box_losses(proposed, targets, nearest[:, None])
        return score, self.giou_weight * giou + self.l1_weight * l1

    def _class_loss(
        self, logits: jax.Array, targets: TubeTargets, queries: jax.Array, inside: jax.Array
    ) -> jax.Array:
        assignment = (
            queries[..., None, :] == jnp.arange(logits.shape[3])[:, None]
        )  # [B, K, T, Q, N]
        matched, no_object = assignment.any(-1), logits.shape[-1] - 1
        classes = (assignment * targets.classes[:, None, None, None]).sum(-1)
        labels = jax.nn.one_hot(jnp.where(matched, classes, no_object), no_object + 1)
        supervised = inside[:, None, :, None]
        logits = jnp.where(supervised[..., None], logits, 0)
        weights = jnp.where(matched, 1, self.no_object_weight * supervised)
        if self.class_loss == "sigmoid":
            error = optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1)
        else:  # The authors' code averages within each frame first.
            error = optax.softmax_cross_entropy(logits, labels)
            weights /= jnp.maximum(matched.sum(-1, keepdims=True), 1)
        return (weights * error).sum((1, 2, 3))


def class_probabilities(logits: jax.Array, class_loss: str) -> jax.Array:
    return jax.nn.sigmoid(logits) if class_loss == "sigmoid" else jax.nn.softmax(logits)
