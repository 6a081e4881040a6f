"""From the model's outputs to a span and tubes (paper, section 4.3). No label is used here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from omnistvg_jax.annotations import Grounding, Tube
from omnistvg_jax.layers.attention import MASKED_LOGIT
from omnistvg_jax.losses.spans import inside_span
from omnistvg_jax.ops import linking
from omnistvg_jax.preprocessing.sampling import Clip
from omnistvg_jax.structs import Array
from omnistvg_jax.tasks.tubes.classes import Classes, bare_words


class FrameOutputs(struct.PyTreeNode):
    """The last decoder layer's outputs for one video."""

    boxes_cxcywh: Array  # [T, Q, 4]
    class_logits: Array  # [T, Q, C + 1]
    probabilities: Array  # [T, Q, C + 1]
    boundary_logits: Array  # [T, 2]
    inside_logits: Array  # [T]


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
class Decoder:
    classes: Classes
    position_base: int
    keep_threshold: float
    inside_weight: float
    max_tubes: int = 0  # 0 for no limit.

    def __call__(self, outputs: FrameOutputs, clip: Clip) -> Grounding:
        first, last = self.span(outputs)
        frames = np.arange(first, last + 1)
        order = linking.link(outputs.boxes_cxcywh[frames], outputs.probabilities[frames])
        tubes = []
        for queries in order.T:
            probabilities = outputs.probabilities[frames, queries]
            absent, index = probabilities[:, -1], int(probabilities[:, :-1].mean(0).argmax())
            word = self.classes.word(index, clip.caption)
            if absent.mean() < self.keep_threshold and word is not None:
                # An object may enter after the event starts, or leave before it ends.
                seen = np.flatnonzero(absent < self.keep_threshold)
                kept = slice(seen[0], seen[-1] + 1)
                samples = frames[kept]
                extent = linking.covered_frames(
                    clip.frame_ids, samples[0], samples[-1], clip.num_frames
                )
                cxcywh = outputs.boxes_cxcywh[samples, queries[kept]]
                tube = Tube(
                    position_id=word + self.position_base,
                    start=extent[0],
                    boxes_xyxy=linking.pixel_boxes(
                        clip.size, clip.frame_ids[samples], cxcywh, *extent
                    ),
                    category=self.classes.category(index),
                    phrase=bare_words(clip.caption)[word],
                    score=round(1 - float(absent.mean()), 4),
                )
                tubes.append(tube)
        if self.max_tubes:
            tubes = sorted(tubes, key=lambda tube: -(tube.score or 0))[: self.max_tubes]
        start, end = linking.covered_frames(clip.frame_ids, first, last, clip.num_frames)
        return grounding(clip, start, end, tubes)

    def span(self, outputs: FrameOutputs) -> tuple[int, int]:
        return linking.best_span(
            outputs.boundary_logits, self.inside_weight * outputs.inside_logits
        )


def grounding(clip: Clip, start: int, end: int, tubes: list[Tube]) -> Grounding:
    ordered = tuple(sorted(tubes, key=lambda tube: tube.position_id))
    return Grounding(
        clip.caption, clip.width, clip.height, clip.fps, clip.num_frames, start, end, ordered
    )
