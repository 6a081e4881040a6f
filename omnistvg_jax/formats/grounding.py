"""The types of a request, of its ground-truth annotation and of a model's prediction."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np

from omnistvg_jax.formats.masks import Masks


@dataclasses.dataclass(frozen=True)
class Tube:
    """One object, with a box in each frame of `[start, end)`, counted from 0."""

    position_id: int  # The index of the caption's word that names the object.
    start: int
    boxes_xyxy: np.ndarray  # [frames, 4] pixels
    category: str | None = None
    phrase: str | None = None
    score: float | None = None
    # These three are not stored. `confidence` [frames] is 0 where the box is only interpolated.
    masks: Masks | None = None
    confidence: np.ndarray | None = None
    number: int | None = None  # What a result calls the object, in every sentence about its video.

    @property
    def end(self) -> int:
        return self.start + len(self.boxes_xyxy)

    @property
    def present(self) -> np.ndarray:
        """[frames] False where the object is out of view, which a box of zeros marks."""
        return np.count_nonzero(self.boxes_xyxy, axis=1) > 0

    def boxes_at(self, frames: np.ndarray) -> np.ndarray:
        """Returns [frames, 4], with zeros outside the tube."""
        inside, xyxy = (self.start <= frames) & (frames < self.end), np.zeros((len(frames), 4))
        xyxy[inside] = self.boxes_xyxy[frames[inside] - self.start]
        return xyxy

    def shows(self, frame: int) -> bool:
        return self.start <= frame < self.end and bool(self.boxes_xyxy[frame - self.start].any())

    def mask_at(self, frame: int) -> np.ndarray | None:
        return self.masks[frame - self.start] if self.masks and self.shows(frame) else None

    def within(self, frames: range) -> Self:
        """Returns the part from the first to the last of those frames that show the object."""
        shown = [row for row in np.flatnonzero(self.present).tolist() if self.start + row in frames]
        rows = slice(shown[0], shown[-1] + 1) if shown else slice(0, 0)
        return dataclasses.replace(
            self,
            start=self.start + rows.start,
            boxes_xyxy=self.boxes_xyxy[rows],
            masks=None if self.masks is None else self.masks[rows],
            confidence=None if self.confidence is None else self.confidence[rows],
        )


@dataclasses.dataclass(frozen=True)
class FrameOccurrence:
    """One time that the event happens, in frames `[start, end)`. Users get it as `Occurrence`."""

    start: int
    end: int
    score: float
    tubes: tuple[Tube, ...] = ()
    seconds: tuple[float, float] | None = None  # The span, where the frame rate may vary.
    # Whether it starts, and whether it ends, only because a detector no longer sees its objects.
    open_ends: tuple[bool, bool] = (False, False)
    doubt: str = ""  # If the answer is unsure, the part of the sentence that is most in doubt.


@dataclasses.dataclass(frozen=True)
class Request:
    """A sentence to ground in a video. It holds no label, so inference cannot read one."""

    caption: str = ""
    _: dataclasses.KW_ONLY
    video: str | None = None  # The file's name, if it is not the record's key.
    segment: tuple[int, int] | None = None  # The file's frames `[first, end)` that are the video.
    file_frames: int | None = None  # The number of frames in the whole file, if the record says.
    warnings: tuple[str, ...] = ()  # The faults that the reader corrected or ignored.


@dataclasses.dataclass(frozen=True)
class Event:
    """What labels and predictions share: a sentence, its frames `[start, end)` and its tubes."""

    caption: str = ""
    width: int = 0
    height: int = 0
    fps: float | None = None
    num_frames: int | None = None
    start: int = 0
    end: int = 0
    tubes: tuple[Tube, ...] = ()
    _: dataclasses.KW_ONLY
    video: str | None = None  # These three are as in `Request`.
    segment: tuple[int, int] | None = None
    warnings: tuple[str, ...] = ()

    def shifted(self, *, frames: int = 0, words: int = 0) -> Self:
        """Adds to every frame number and word position, and sorts the tubes by their words."""
        tubes = _shifted(self.tubes, frames, words)
        return dataclasses.replace(
            self, start=self.start + frames, end=self.end + frames, tubes=tubes
        )


@dataclasses.dataclass(frozen=True)
class Annotation(Event):
    """The ground truth for one sentence."""

    sentence_type: str | None = None  # Each type also gets scores of its own.

    @property
    def file_frames(self) -> int | None:
        """The number of frames in the whole file, if the record says."""
        return None if self.segment else self.num_frames


@dataclasses.dataclass(frozen=True)
class Grounding(Event):
    """A prediction for one sentence. Its span and its tubes are those of its best occurrence.

    A moment retrieval model fills `moments` and `saliency`, and has no tubes.
    """

    used_labels: bool = False  # True only for the authors' test procedure, `--as-published`.
    seconds: tuple[float, float] | None = None  # The span, where the frame rate may vary.
    # [N, 3] start, end and score, best first; and [clips] each clip's relevance to the sentence.
    moments: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3)))
    saliency: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    occurrences: tuple[FrameOccurrence, ...] = ()  # Best first.
    sampled: tuple[int, ...] = ()  # The frames that the model saw. They are not stored.
    part: range | None = None  # The frames that were searched, if not all.
    notes: tuple[str, ...] = ()  # What the user should be told, such as what was not found.

    @classmethod
    def from_event(cls, event: Event, *, used_labels: bool = False) -> Self:
        fields = {field.name: getattr(event, field.name) for field in dataclasses.fields(Event)}
        return cls(**fields, used_labels=used_labels)

    @property
    def all_tubes(self) -> tuple[Tube, ...]:
        """The tubes of the best occurrence, and then those of the others."""
        return *self.tubes, *(tube for one in self.occurrences[1:] for tube in one.tubes)

    def with_occurrences(self, occurrences: Iterable[FrameOccurrence]) -> Self:
        """Ranks the occurrences by score, and takes the span and the tubes from the best."""
        ranked = tuple(sorted(occurrences, key=lambda occurrence: -occurrence.score))
        best = ranked[0] if ranked else FrameOccurrence(0, 0, 0)
        return dataclasses.replace(
            self, occurrences=ranked, start=best.start, end=best.end, tubes=best.tubes
        )

    def shifted(self, *, frames: int = 0, words: int = 0) -> Self:
        return dataclasses.replace(
            super().shifted(frames=frames, words=words),
            sampled=tuple(frame + frames for frame in self.sampled),
            occurrences=tuple(
                FrameOccurrence(
                    o.start + frames,
                    o.end + frames,
                    o.score,
                    _shifted(o.tubes, frames, words),
                    doubt=o.doubt,
                )
                for o in self.occurrences
            ),
        )


def _shifted(tubes: Iterable[Tube], frames: int, words: int) -> tuple[Tube, ...]:
    return tuple(
        dataclasses.replace(tube, position_id=tube.position_id + words, start=tube.start + frames)
        for tube in sorted(tubes, key=lambda tube: tube.position_id)
    )
