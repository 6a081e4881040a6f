"""The authors' test procedure. It asks the labels which tubes to keep, so it is not inference."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language.words import split_words
from omnistvg_jax.models.base import DecodeOptions, WindowOutputs
from omnistvg_jax.models.omnitube import decoding
from omnistvg_jax.models.omnitube.model import OmniTubeModel
from omnistvg_jax.ops import boxes, linking
from omnistvg_jax.pipelines.records import TubeLabels, TubeSample


@dataclasses.dataclass(frozen=True)
class LabelledClip(TubeSample):
    labels: TubeLabels


class AsPublished(OmniTubeModel):
    def calibration(self, stored: object = None) -> None:
        return None

    def passes(self, length: int) -> list[slice]:
        """The even frames and the odd frames."""
        return [slice(first, length, 2) for first in range(min(length, 2))]

    def decode(self, question: Any, passes: WindowOutputs, wanted: DecodeOptions) -> Grounding:
        """Joins the outputs of the passes, and keeps one tube for each annotated object."""
        clip, classes, order = question, self.postprocessor.classes, np.arange(len(question))
        seen = [(order[part], padded.first(len(order[part]))) for part, padded in passes]
        ends = [
            clip.frame_ids[own[list(self.postprocessor.span(outputs))]] for own, outputs in seen
        ]
        start, end = int(np.min(ends)), int(np.max(ends)) + 1
        in_time = np.argsort(np.concatenate([own for own, _ in seen]))
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[in_time], *(x for _, x in seen))
        linked = order[:, None], linking.link_queries(joined.boxes_cxcywh, joined.probabilities)
        scores = softmax(joined.class_logits[linked][..., :-1].sum(0), axis=-1)
        named = [index for index in classes.of_objects(clip.labels) if 0 <= index < classes.count]
        pairs, tubes = linear_sum_assignment(scores[:, named], maximize=True), []
        for query, target in zip(*pairs, strict=True):
            index, word = named[target], classes.word(named[target], clip.caption)
            tube = Tube(
                position_id=index if word is None else word,
                start=start,
                boxes_xyxy=_pixel_boxes(clip, joined.boxes_cxcywh[linked][:, query], start, end),
                category=classes.category(index),
                phrase="" if word is None else split_words(clip.caption)[word],
                score=round(float(scores[query, index]), 4),
            )
            tubes.append(tube)
        return dataclasses.replace(decoding.grounding(clip, start, end, tubes), used_labels=True)


def _pixel_boxes(clip: TubeSample, cxcywh: np.ndarray, start: int, end: int) -> np.ndarray:
    """The authors cut boxes at the top and left only, and move them a fifth of the way to the next
    sample in each frame, however far off that is."""
    xyxy, frames = (boxes.to_xyxy(cxcywh) * np.tile(clip.size, 2)).clip(0), np.arange(start, end)
    before = np.searchsorted(clip.frame_ids, frames, "right") - 1
    steps = np.diff(xyxy, axis=0, append=xyxy[-1:]) / 5
    return (xyxy[before] + (frames - clip.frame_ids[before])[:, None] * steps[before]).round(2)
