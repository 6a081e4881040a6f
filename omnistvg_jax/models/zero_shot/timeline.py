"""From boxes in a video's samples to tubes in its frames."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.formats.grounding import Occurrence, Tube
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.media.shots import ShotBoundaries
from omnistvg_jax.ops import linking


class Pick(NamedTuple):
    """An object that a phrase means."""

    samples: np.ndarray
    boxes_cxcywh: np.ndarray
    score: float


@dataclasses.dataclass(frozen=True)
class Timeline:
    frame_ids: np.ndarray
    num_frames: int
    size: tuple[int, int]  # Width first.
    breaks: ShotBoundaries

    def frames_of(self, samples: range) -> tuple[int, int]:
        """An end moves to a cut or a jump, if one lies between its two samples."""
        ids = self.frame_ids
        edges = list(linking.covered_frames(ids, np.array(samples), self.num_frames))
        bounds = np.concatenate([[-1], ids, [self.num_frames]])
        for side, after in enumerate((samples.start, samples.stop)):
            for frames in (self.breaks.jumps,) * (0 < after < len(ids)) + (self.breaks.cuts,):
                first, stop = frames.searchsorted(bounds[after : after + 2], "right")
                if first < stop:
                    edges[side] = int(frames[first if side else stop - 1])
        return edges[0], edges[1]

    def occurrence(
        self, samples: range, picks: Iterable[tuple[Phrase, Sequence[Pick]]]
    ) -> Occurrence | None:
        """Its score is the mean, over the phrases, of their best tubes'."""
        frames, tubes, scores = self.frames_of(samples), [], []
        for phrase, own in picks:
            found = list(self._tubes(phrase, own, samples, frames))
            tubes += found[: limits.OBJECTS]
            scores.append(max((tube.score or 0 for tube in found), default=0))
        return Occurrence(*frames, float(np.mean(scores)), tuple(tubes)) if tubes else None

    def _tubes(
        self, phrase: Phrase, picks: Sequence[Pick], samples: range, frames: tuple[int, int]
    ) -> Iterator[Tube]:
        for pick in picks:
            rows = slice(*pick.samples.searchsorted([samples.start, samples.stop]))
            if len(own := pick.samples[rows]):
                start, end = linking.covered_frames(self.frame_ids, own, self.num_frames)
                start = frames[0] if own[0] == samples[0] else start
                end = frames[1] if own[-1] == samples[-1] else end
                sampled = self.frame_ids[own], pick.boxes_cxcywh[rows]
                xyxy = linking.pixel_boxes(self.size, *sampled, start, end)
                score = round(pick.score, 4)
                yield Tube(phrase.position, start, xyxy, phrase=phrase.text, score=score)


def shortfalls(phrases: Iterable[Phrase], tubes: Sequence[Tube]) -> Iterator[str]:
    """Yields a note for each phrase that has fewer tubes than it names."""
    for phrase in phrases:
        count = sum(tube.position_id == phrase.position for tube in tubes)
        if count < (phrase.count or 1):
            yield (f"Found only {count} for" if count else "Not found:") + f' "{phrase.text}".'
