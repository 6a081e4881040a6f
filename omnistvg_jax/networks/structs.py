"""The arrays that pass between the pipeline, the models and the losses.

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
    view: Array | None = None  # [B, 4] the random crop and flip; see ops/augment.py


class TubeTargets(struct.PyTreeNode):
    boxes_cxcywh: Array  # [B, T, N, 4] fractions of the frame
    box_mask: Array  # [B, T, N]
    classes: Array  # [B, N] word position or category
    span: Array  # [B, 2] first and last sampled frame of the event, both included


class CandidateTargets(TubeTargets):
    """The span of a sentence that is absent ends before it starts."""

    supervised_words: Array  # [B, L] false where the labels do not say which tubes a word names


class Proposals(struct.PyTreeNode):
    """A score and a box for each cell of the appearance map, as in two-stage DETRs."""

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
    inside_logits: Array  # [B, K, T]; with the region-guided decoder, K is `layers_before_regions`
    proposals: Proposals | None = None  # Present with `anchors=text` or `pointing=true`.
    regions: SpanOutputs | None = None  # In place of the boundary logits.


class CandidateInputs(struct.PyTreeNode):
    """The input of `omnitube:open`: Q candidate tubes from the zero-shot engine, and its logits.

    L counts words here, not tokens.
    """

    keys: Array  # [B, T, Q, D] float16, the detector's class embedding of each box
    offsets: Array  # [B, T, Q] the detector's logit for a word is `key @ word + offset`
    boxes_cxcywh: Array  # [B, T, Q, 4]
    box_mask: Array  # [B, T, Q]
    scenes: Array  # [B, T, D] float16, the image-text model's embedding of each frame
    frame_features: Array  # [B, T, D] the engine's hand-designed features of each frame
    frame_mask: Array  # [B, T]
    words: Array  # [B, L, D] float16, the detector's embedding of each word
    roles: Array  # [B, L, 3] is a head noun; is in a noun phrase; is in the subject
    phrases: Array  # [B, L] the id of each word's phrase
    word_mask: Array  # [B, L]
    tube_features: Array  # [B, Q, L, D] the engine's features of a tube for a head noun
    presence: Array  # [B, Q, L] the engine's logits; see `Corrections` for these three
    choice: Array  # [B, Q, L]
    inside: Array  # [B, T]
    chance: Array  # [B] the engine's log odds that the sentence is true
    has_chance: Array  # [B] false if the engine gave none, as it does with no verifier
    subject: Array  # [B] whether only the sentence's subject is to be grounded


class Corrections(struct.PyTreeNode):
    """The residuals that `omnitube:open` adds to the zero-shot engine's logits and boxes."""

    presence: Array  # [B, Q, L] binary logits of "this word names this tube"
    choice: Array  # [B, Q, L] logits of a softmax over the tubes, for each word
    boxes: Array  # [B, T, Q, 4] see `boxes.apply_deltas`
    inside: Array  # [B, T] binary logits of "this frame is inside the event"
    # [B, T] log odds that the sentence is true, to be averaged over the span; None with no verifier
    chance: Array | None = None


class MomentInputs(struct.PyTreeNode):
    clips: Array  # [B, T, D] float16 features
    clip_mask: Array  # [B, T]
    words: Array  # [B, L, D] float16 features
    word_mask: Array  # [B, L]


class MomentTargets(struct.PyTreeNode):
    spans: Array  # [B, N, 2] centre and width, as fractions of the video
    span_mask: Array  # [B, N]
    relevant: Array  # [B, T]
    grades: Array  # [B, T] the sum of a clip's saliency ratings
    pairs: Array  # [B, 2, 2] two pairs of clip indices, the more salient clip first


class MomentOutputs(struct.PyTreeNode):
    regions: SpanOutputs
    saliency: Array  # [B, T]
    clips: Array  # [B, T, D] projected, before the cross-modal encoder
    words: Array  # [B, L, D]
