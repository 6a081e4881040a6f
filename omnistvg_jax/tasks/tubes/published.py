"""The authors' test procedure. It asks the labels which tubes to keep, so it is not inference."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from omnistvg_jax.annotations import Grounding, Tube
from omnistvg_jax.ops import boxes, linking
from omnistvg_jax.preprocessing.sampling import Clip
from omnistvg_jax.tasks.tubes import decoding
from omnistvg_jax.tasks.tubes.classes import bare_words


def passes(length: int) -> list[slice]:
    """The even frames and the odd frames."""
    return [slice(first, None, 2) for first in range(min(length, 2))]


def decode(
    outputs: Sequence[decoding.FrameOutputs],
    clip: Clip,
    true_classes: Sequence[int],
    decoder: decoding.Decoder,
) -> Grounding:
    """Joins the outputs of the `passes`, and keeps one tube for each annotated object."""
    length = len(clip.frame_ids)
    samples = [np.arange(length)[frames] for frames in passes(length)]
    ends = [
        clip.frame_ids[own[list(decoder.span(output))]]
        for own, output in zip(samples, outputs, strict=True)
    ]
    start, end = int(np.min(ends)), int(np.max(ends)) + 1
    in_time = np.argsort(np.concatenate(samples))
    joined = jax.tree.map(lambda *parts: np.concatenate(parts)[in_time], *outputs)
    linked = np.arange(length)[:, None], linking.link(joined.boxes_cxcywh, joined.probabilities)
    scores = softmax(joined.class_logits[linked][..., :-1].sum(0), axis=-1)
    wanted = [index for index in true_classes if 0 <= index < decoder.classes.count]
    tubes = []
    for query, target in zip(*linear_sum_assignment(scores[:, wanted], maximize=True), strict=True):
        index, cxcywh = wanted[target], joined.boxes_cxcywh[linked][:, query]
        word = decoder.classes.word(index, clip.caption)
        tube = Tube(
            position_id=(index if word is None else word) + decoder.position_base,
            start=start,
            boxes_xyxy=_pixel_boxes(clip, cxcywh, start, end),
            category=decoder.classes.category(index),
            phrase="" if word is None else bare_words(clip.caption)[word],
            score=round(float(scores[query, index]), 4),
        )
        tubes.append(tube)
    return dataclasses.replace(decoding.grounding(clip, start, end, tubes), used_labels=True)


def _pixel_boxes(clip: Clip, cxcywh: np.ndarray, start: int, end: int) -> np.ndarray:
    """The authors cut boxes at the top and left only, and move them a fifth of the way to the next
    sample in each frame, however far off that is."""
    xyxy, frames = (boxes.to_xyxy(cxcywh) * np.tile(clip.size, 2)).clip(0), np.arange(start, end)
    before = np.searchsorted(clip.frame_ids, frames, "right") - 1
    steps = np.diff(xyxy, axis=0, append=xyxy[-1:]) / 5
    return (xyxy[before] + (frames - clip.frame_ids[before])[:, None] * steps[before]).round(2)
