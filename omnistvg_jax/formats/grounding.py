"""The one shape of an answer or a label. Formats, scores, drawings and text are made from it."""

import dataclasses
from collections.abc import Iterable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Tube:
    """One object, with a box in each frame of `[start, end)`, counted from 0."""

    position_id: int
    start: int
    boxes_xyxy: np.ndarray  # [frames, 4] pixels
    category: str | None = None
    phrase: str | None = None
    score: float | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.boxes_xyxy)

    @property
    def present(self) -> np.ndarray:
        """[frames] false where the object is away, which a box of zeros says."""
        return np.count_nonzero(self.boxes_xyxy, axis=1) > 0


@dataclasses.dataclass(frozen=True)
class Occurrence:
    """One time that the event happens, in the frames `[start, end)`."""

    start: int
    end: int
    score: float
    tubes: tuple[Tube, ...] = ()
    seconds: tuple[float, float] | None = None  # The span, where the frame rate may vary.


@dataclasses.dataclass(frozen=True)
class Grounding:
    """A sentence, the frames `[start, end)` of its event, and the objects that it names.

    One that was made from features has ranked `moments`, but no picture and no frames.
    """

    caption: str = ""
    width: int = 0
    height: int = 0
    fps: float | None = None
    num_frames: int | None = None
    start: int = 0
    end: int = 0
    tubes: tuple[Tube, ...] = ()
    used_labels: bool = False
    seconds: tuple[float, float] | None = None  # The span, where the frame rate may vary.
    # [N, 3] start, end and score, best first, and [clips] how much each is to the point.
    moments: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3)))
    saliency: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    occurrences: tuple[Occurrence, ...] = ()  # Best first.
    sampled: tuple[int, ...] = ()  # The frames that the model saw. No file holds them.
    part: range | None = None  # The frames that it was asked about, if not all.
    notes: tuple[str, ...] = ()  # What the user should be told, such as what was not found.
    video: str | None = None  # The file's name, if it is not the key.
    segment: tuple[int, int] | None = None  # The file's frames `[first, end)` that are the video.
    sentence_type: str | None = None  # Each type also gets scores of its own.
    mended: tuple[str, ...] = ()  # The kinds of fault that its reader put right or passed over.

    @property
    def file_frames(self) -> int | None:
        """What the record says is the number of frames in its whole file."""
        return None if self.segment else self.num_frames

    @property
    def all_tubes(self) -> tuple[Tube, ...]:
        """The tubes of the best occurrence, and then those of the others."""
        return *self.tubes, *(tube for one in self.occurrences[1:] for tube in one.tubes)

    def with_occurrences(self, found: Iterable[Occurrence]) -> "Grounding":
        """Ranks them, and takes its span and its tubes from the best."""
        ranked = tuple(sorted(found, key=lambda occurrence: -occurrence.score))
        best = ranked[0] if ranked else Occurrence(0, 0, 0)
        return dataclasses.replace(
            self, occurrences=ranked, start=best.start, end=best.end, tubes=best.tubes
        )

    def shifted(self, *, frames: int = 0, words: int = 0) -> "Grounding":
        """Counts the frames or the words from elsewhere. The tubes come in their words' order."""

        def shifted(tubes: Iterable[Tube]) -> tuple[Tube, ...]:
            return tuple(
                dataclasses.replace(t, position_id=t.position_id + words, start=t.start + frames)
                for t in sorted(tubes, key=lambda tube: tube.position_id)
            )

        return dataclasses.replace(
            self,
            start=self.start + frames,
            end=self.end + frames,
            tubes=shifted(self.tubes),
            sampled=tuple(frame + frames for frame in self.sampled),
            occurrences=tuple(
                Occurrence(o.start + frames, o.end + frames, o.score, shifted(o.tubes))
                for o in self.occurrences
            ),
        )
