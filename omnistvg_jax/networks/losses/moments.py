"""RGTR's loss: the decoder's losses, saliency, and the alignment of clips with words."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax

from omnistvg_jax.core.arrays import Batch, Gather
from omnistvg_jax.core.typed import Record, Weight
from omnistvg_jax.networks.attention import MASKED_LOGIT
from omnistvg_jax.networks.losses.regions import RegionLoss
from omnistvg_jax.networks.structs import MomentOutputs
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.ops.vectors import clip_word_similarity, l2_normalize, masked_mean

_MARGIN = 0.2
_GRADES = 12  # Three ratings of up to 4.
_TEMPERATURE = 0.07


class MomentLoss(Record):
    """The fields are those of `config.loss`; docs/configuration.md explains them."""

    regions: RegionLoss
    saliency_weight: Weight
    align_weight: Weight
    local_weight: Weight
    rank_form: Literal["tr_detr", "paper"]
    align_form: Literal["tr_detr", "paper"]

    def __call__(
        self, outputs: MomentOutputs, batch: Batch, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Returns the weighted terms, [B] each."""
        inputs, targets, mask = batch.inputs, batch.targets, batch.inputs.clip_mask
        high, low = jnp.take_along_axis(outputs.saliency[:, None], targets.pairs, axis=-1).T
        video = masked_mean(outputs.clips, mask)
        sentence = masked_mean(outputs.words, inputs.word_mask)
        similarity = clip_word_similarity(outputs.clips, outputs.words, inputs.word_mask)
        local = optax.sigmoid_binary_cross_entropy(similarity / _TEMPERATURE, targets.relevant)
        return self.regions(outputs.regions, targets.spans, targets.span_mask, matcher) | {
            "margin": self.saliency_weight * jax.nn.relu(_MARGIN + low - high).sum(0),
            "rank": self.saliency_weight * self._rank(outputs.saliency, targets.grades, mask),
            "align": self.align_weight * self._align(video, sentence, mask.any(1), gather),
            "local": self.local_weight * masked_mean(local[..., None], mask)[:, 0],
        }

    def _rank(self, saliency: jax.Array, grades: jax.Array, mask: jax.Array) -> jax.Array:
        """Returns QD-DETR's rank-aware contrastive loss, with each grade in turn as threshold."""
        paper = self.rank_form == "paper"
        logits = jnp.where(mask, saliency / (_TEMPERATURE if paper else 0.5), MASKED_LOGIT)
        log_probabilities = jax.nn.log_softmax(logits)[:, None]
        high = (grades[:, None] >= jnp.arange(1, _GRADES)[:, None]) & mask[:, None]
        if paper:
            mass = jax.nn.logsumexp(jnp.where(high, log_probabilities, MASKED_LOGIT), axis=-1)
            return -jnp.where(high.any(-1), mass, 0).sum(1)
        return (
            -(jnp.where(high, log_probabilities, 0).sum(-1) / jnp.maximum(high.sum(-1), 1)).sum(1)
            / _GRADES
        )

    def _align(
        self, video: jax.Array, sentence: jax.Array, real: jax.Array, gather: Gather
    ) -> jax.Array:
        """Returns the contrastive loss between all videos and sentences of the global batch."""
        if self.align_form != "paper":
            video, sentence = l2_normalize(video) / _TEMPERATURE, l2_normalize(sentence)
        videos, sentences, real = gather(video), gather(sentence), gather(real)
        positive = (video * sentence).sum(-1)
        if self.align_form == "paper":
            pairs = jnp.where(real[:, None] & real, videos @ sentences.T, MASKED_LOGIT)
            return jax.nn.logsumexp(pairs) - positive
        both_ways = jnp.stack([video @ sentences.T, sentence @ videos.T])
        return (
            jax.nn.logsumexp(jnp.where(real, both_ways, MASKED_LOGIT), axis=-1).mean(0) - positive
        )
