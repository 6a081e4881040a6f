"""Arrays that pass between the pipeline, the models and the losses.

Axes: B videos, T frames, H W pixels, L tokens, Q queries, N targets, K decoder layers,
C classes, D features. A mask is True for real data, and padding comes last.
"""

from flax import struct

from omnistvg_jax.core.arrays import Array


class TubeInputs(struct.PyTreeNode):
    frames: Array  # [B, T, H, W, 3] uint8 RGB
    frame_mask: Array  # [B, T]
    tokens: Array  # [B, L] int32
    token_mask: Array  # [B, L]
    token_words: Array  # [B, L] each token's word, counted from 0; -1 for a marker such as <s>
    view: Array | None = None  # [B, 4] training's crop and flip; see ops/augment.py


class TubeTargets(struct.PyTreeNode):
    boxes_cxcywh: Array  # [B, T, N, 4] fractions of the frame
    box_mask: Array  # [B, T, N]
    classes: Array  # [B, N] word position or category
    span: Array  # [B, 2] first and last sampled frame of the event, both included


class CandidateTargets(TubeTargets):
    supervised_words: Array  # [B, L] false where the labels do not tell which tubes a word names


class Proposals(struct.PyTreeNode):
    """What each cell of the appearance map offers as an anchor."""

    logits: Array  # [B, T, h, w] "the centre of a named object is here"
    boxes_cxcywh: Array  # [B, T, h, w, 4]


class SpanOutputs(struct.PyTreeNode):
    """The region-guided decoder's float32 predictions, from every layer."""

    spans: Array  # [B, K, Q, 2] centre and width, as fractions of the video
    logits: Array  # [B, K, Q] confidence
    iou_logits: Array | None  # [B, K, Q] expected IoU


class TubeOutputs(struct.PyTreeNode):
    """Float32 predictions of every decoder layer."""

    boxes_cxcywh: Array  # [B, K, T, Q, 4]
    class_logits: Array  # [B, K, T, Q, C + 1]; the last class is "no object"
    boundary_logits: Array | None  # [B, K, T, 2] start and end
    inside_logits: Array  # [B, K, T]
    proposals: Proposals | None  # With text anchors, or learned ones that point.
    regions: SpanOutputs | None = None  # In place of the boundary logits.


class CandidateInputs(struct.PyTreeNode):
    """A detector's tubes, and what the zero-shot engine makes of them. L counts words here."""

    keys: Array  # [B, T, Q, D] float16
    offsets: Array  # [B, T, Q]
    boxes_cxcywh: Array  # [B, T, Q, 4]
    box_mask: Array  # [B, T, Q]
    scenes: Array  # [B, T, D] float16
    frame_features: Array  # [B, T, D]
    frame_mask: Array  # [B, T]
    words: Array  # [B, L, D] float16
    roles: Array  # [B, L, 3] a phrase's head; in a phrase; in the subject's
    phrases: Array  # [B, L] a number that the words of one phrase share
    word_mask: Array  # [B, L]
    tube_features: Array  # [B, Q, L, D]
    presence: Array  # [B, Q, L] the engine's logits, to which `Corrections` are added
    choice: Array  # [B, Q, L]
    inside: Array  # [B, T]
    subject: Array  # [B] whether only the subject is sought


class Corrections(struct.PyTreeNode):
    presence: Array  # [B, Q, L] "this word names this tube"
    choice: Array  # [B, Q, L] the same, where the tubes compete for the word
    boxes: Array  # [B, T, Q, 4]; see `boxes.corrected`
    inside: Array  # [B, T]


class MomentInputs(struct.PyTreeNode):
    clips: Array  # [B, T, D] float16 features
    clip_mask: Array  # [B, T]
    words: Array  # [B, L, D] float16 features
    word_mask: Array  # [B, L]


class MomentTargets(struct.PyTreeNode):
    spans: Array  # [B, N, 2] centre and width, as fractions of the video
    span_mask: Array  # [B, N]
    relevant: Array  # [B, T]
    grades: Array  # [B, T] the sum of a clip's ratings
    pairs: Array  # [B, 2, 2] clips, of which the first should be the more salient


class MomentOutputs(struct.PyTreeNode):
    regions: SpanOutputs
    saliency: Array  # [B, T]
    clips: Array  # [B, T, D] projected, before they meet the words
    words: Array  # [B, L, D]
