"""Interpolates boxes in a video's sampled frames into tubes, with a box in every frame."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.formats.grounding import FrameOccurrence, Tube
from omnistvg_jax.language.phrases import Phrase, is_understood
from omnistvg_jax.media.shots import ShotBoundaries
from omnistvg_jax.models.zero_shot.tracking import Detections
from omnistvg_jax.ops import linking


class SampledTube(NamedTuple):
    timesteps: np.ndarray  # [N] indices of sampled frames
    boxes_cxcywh: np.ndarray  # [N, 4]
    score: float
    # The same object's detections by frame number, in the sampled frames and any others.
    detections: Detections | None = None


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Maps a video's sampled frames to its frame numbers and pixels."""

    frame_ids: np.ndarray
    num_frames: int
    size: tuple[int, int]  # Width and height.
    breaks: ShotBoundaries

    def occurrence(
        self, timesteps: range, objects: Iterable[tuple[Phrase, Sequence[SampledTube]]]
    ) -> FrameOccurrence | None:
        """Cuts the tubes to a span. The score is the mean of each phrase's best tube score."""
        frames, tubes, scores = self.frame_span(timesteps), [], []
        for phrase, sampled in objects:
            phrase_tubes = list(self._tubes(phrase, sampled, timesteps, frames))
            tubes += phrase_tubes[: limits.OBJECTS]
            scores.append(max((tube.score or 0 for tube in phrase_tubes), default=0))
        return FrameOccurrence(*frames, float(np.mean(scores)), tuple(tubes)) if tubes else None

    def frame_span(self, timesteps: range) -> tuple[int, int]:
        """Returns `[start, end)`. Each end snaps to a cut or a jump between its two timesteps."""
        ids = self.frame_ids
        edges = list(linking.covered_frames(ids, np.array(timesteps), self.num_frames))
        bounds = np.concatenate([[-1], ids, [self.num_frames]])
        for side, after in enumerate((timesteps.start, timesteps.stop)):
            for frames in (self.breaks.jumps,) * (0 < after < len(ids)) + (self.breaks.cuts,):
                first, stop = frames.searchsorted(bounds[after : after + 2], "right")
                if first < stop:
                    edges[side] = int(frames[first if side else stop - 1])
        return edges[0], edges[1]

    def _tubes(
        self,
        phrase: Phrase,
        tubes: Sequence[SampledTube],
        timesteps: range,
        frames: tuple[int, int],
    ) -> Iterator[Tube]:
        for tube in tubes:
            rows = slice(*tube.timesteps.searchsorted([timesteps.start, timesteps.stop]))
            if len(inside := tube.timesteps[rows]):
                start, end = linking.covered_frames(self.frame_ids, inside, self.num_frames)
                start = frames[0] if inside[0] == timesteps[0] else start
                end = frames[1] if inside[-1] == timesteps[-1] else end
                ids, cxcywh, scores = self.frame_ids[inside], tube.boxes_cxcywh[rows], np.ones(1)
                if tube.detections:
                    own = tube.detections[
                        slice(*tube.detections.timesteps.searchsorted([start, end]))
                    ]
                    ids, cxcywh, scores = own.timesteps, own.boxes_cxcywh, own.scores
                xyxy = linking.pixel_boxes(self.size, ids, cxcywh, start, end)
                confidence = np.zeros(len(xyxy))
                confidence[ids - start] = scores
                text, score = phrase.text, round(tube.score, 4)
                yield Tube(phrase.position, start, xyxy, None, text, score, confidence=confidence)


def missing_object_notes(phrases: Iterable[Phrase], tubes: Sequence[Tube]) -> Iterator[str]:
    """Yields a note for each phrase that has fewer tubes than it names."""
    for phrase in phrases:
        count = sum(tube.position_id == phrase.position for tube in tubes)
        if count < (phrase.count or 1):
            absent = "Not found:" if is_understood(phrase) else "Not understood:"
            yield (f"Found only {count} for" if count else absent) + f' "{phrase.text}".'
