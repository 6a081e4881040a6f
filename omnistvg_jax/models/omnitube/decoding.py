"""From the model's outputs to a span and tubes (paper, section 4.3). No label is used here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from omnistvg_jax.core.arrays import Array
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language import parser
from omnistvg_jax.language.words import split_words
from omnistvg_jax.models.base import DecodeOptions
from omnistvg_jax.models.calibration import NO_OBJECT, Calibration
from omnistvg_jax.models.omnitube.classes import ClassVocabulary
from omnistvg_jax.models.omnitube.config import TubeInferenceConfig
from omnistvg_jax.networks.attention import MASKED_LOGIT
from omnistvg_jax.networks.losses.spans import inside_span
from omnistvg_jax.ops import linking
from omnistvg_jax.pipelines.records import TubeSample


class FrameOutputs(struct.PyTreeNode):
    """The last decoder layer's outputs for one video."""

    boxes_cxcywh: Array  # [T, Q, 4]
    class_logits: Array  # [T, Q, C + 1]
    probabilities: Array  # [T, Q, C + 1]
    boundary_logits: Array  # [T, 2]
    inside_logits: Array  # [T]

    def first(self, count: int) -> "FrameOutputs":
        return jax.tree.map(lambda x: x[:count], self)


def boundaries_of_best(
    spans: jax.Array, scores: jax.Array, frame_scores: jax.Array, frame_mask: jax.Array
) -> jax.Array:
    """Returns boundary logits [B, T, 2] that allow only the best of the spans [B, Q, 2].

    A span is worth the logarithm of its score [B, Q], plus its frames' scores [B, T].
    """
    length, frames = frame_mask.sum(1)[:, None, None], jnp.arange(frame_mask.shape[1])
    ends = (jnp.round(spans * length) - jnp.arange(2)).clip(0, length - 1)
    ends = jax.lax.cummax(ends, axis=2)
    held = jax.vmap(inside_span, in_axes=(1, None), out_axes=1)(ends, frame_mask)
    worth = jnp.log(scores) + jnp.where(held, frame_scores[:, None], 0).sum(-1)
    best = jnp.take_along_axis(ends, worth.argmax(-1)[:, None, None], axis=1)
    return jnp.where(frames[:, None] == best, 0, MASKED_LOGIT)


@dataclasses.dataclass(frozen=True)
class TubePostprocessor:
    classes: ClassVocabulary
    inference: TubeInferenceConfig
    prior: Calibration | None  # With one, every tube is returned, for a calibration to choose from.

    def __call__(
        self, outputs: FrameOutputs, clip: TubeSample, offset: int, wanted: DecodeOptions
    ) -> Grounding:
        """`offset` is the clip's sample at which the outputs begin."""
        (first, last), threshold, tubes = self.span(outputs), self._threshold(wanted), []
        frames, subject = np.arange(first, last + 1), _subject(clip.caption, wanted)
        for queries in linking.link_queries(
            outputs.boxes_cxcywh[frames], outputs.probabilities[frames]
        ).T:
            probabilities = outputs.probabilities[frames, queries]
            absent, index = probabilities[:, -1], int(probabilities[:, :-1].mean(0).argmax())
            word = self.classes.word(index, clip.caption)
            word = subject if word is None else word
            if (absent.mean() < threshold or wanted.subject or self.prior) and word is not None:
                # An object may enter after the event starts, or leave before it ends.
                seen = np.flatnonzero((absent < threshold) | (absent >= threshold).all())
                kept = slice(seen[0], seen[-1] + 1)
                cxcywh, samples = (
                    outputs.boxes_cxcywh[frames[kept], queries[kept]],
                    offset + frames[kept],
                )
                start, end = linking.covered_frames(clip.frame_ids, samples, clip.num_frames)
                xyxy = linking.pixel_boxes(clip.size, clip.frame_ids[samples], cxcywh, start, end)
                names = self.classes.category(index), split_words(clip.caption)[word]
                tubes.append(Tube(word, start, xyxy, *names, round(1 - float(absent.mean()), 4)))
        if wanted.subject:  # A model that learned from one tube a sentence names no word.
            named = [
                t for t in tubes if t.position_id == subject and (t.score or 0) > 1 - threshold
            ]
            tubes = [max(named or tubes, key=lambda tube: tube.score or 0)]
        if most := self.inference.max_tubes:
            tubes = sorted(tubes, key=lambda tube: -(tube.score or 0))[:most]
        start, end = linking.covered_frames(clip.frame_ids, offset + frames, clip.num_frames)
        return grounding(clip, start, end, tubes)

    def _threshold(self, wanted: DecodeOptions) -> float:
        """Returns the no-object probability below which an object is seen."""
        if self.prior:
            return 1 - self.prior.least_score
        return self.inference.keep_threshold if wanted.threshold is None else 1 - wanted.threshold

    def span(self, outputs: FrameOutputs) -> tuple[int, int]:
        inside = self.inference.inside_weight * outputs.inside_logits
        return linking.best_span(outputs.boundary_logits, inside)


def _subject(caption: str, wanted: DecodeOptions) -> int | None:
    if not wanted.subject:
        return None
    return next(
        (m.phrase.position for m in parser.parse_sentence(caption, subject=True).mentions), 0
    )


def grounding(clip: TubeSample, start: int, end: int, tubes: list[Tube]) -> Grounding:
    about = clip.caption, *clip.size, clip.fps, clip.num_frames
    notes = () if tubes else (NO_OBJECT,)
    return Grounding(*about, start, end, tuple(tubes), notes=notes).shifted()
