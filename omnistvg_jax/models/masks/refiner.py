"""The stage that gives any model's tubes a mask, and a box from it, on every frame."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.media import shots as shot_boundaries
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.masks.propagation import Target
from omnistvg_jax.models.masks.tracker import MaskTracker
from omnistvg_jax.ops import boxes

_PROMPTS = 3  # The boxes of a tube that are tried as its prompt, in each shot.
_DUPLICATE_IOU = 0.8  # Two tubes of one word whose boxes overlap this much follow one object.


@dataclasses.dataclass(frozen=True)
class MaskRefiner:
    tracker: MaskTracker
    whole_video: bool = False  # Follow the objects before and after the event too.

    def __repr__(self) -> str:
        return f"masks {self.tracker.identity()} {self.whole_video}"

    def __call__(self, video: Video, prediction: Grounding) -> Grounding:
        if not prediction.all_tubes:
            return prediction
        shots, sampled = shot_boundaries.find_shots(video), np.array(prediction.sampled, int)
        occurrences, objects = [], []
        for occurrence, frames in self._reaches(prediction.occurrences, shots):
            occurrences.append(occurrence)
            for tube in occurrence.tubes:
                targets = _targets(tube, _sureness(tube, occurrence.tubes, sampled), frames, shots)
                objects.append((tube, list(targets)))
        followed = iter(self.tracker.follow(video, objects))
        refined, notes = [], list(prediction.notes)
        for occurrence in occurrences:
            tubes: list[Tube] = []
            for tube, new in zip(occurrence.tubes, followed, strict=False):
                if not len(new.boxes_xyxy):
                    notes.append(f'No mask was found for "{tube.phrase}", so it keeps its boxes.')
                    new = tube
                if not any(_is_duplicate(new, other) for other in tubes):
                    tubes.append(new)
            refined.append(self._with_tubes(occurrence, tubes))
        return dataclasses.replace(prediction.with_occurrences(refined), notes=tuple(notes))

    def _reaches(
        self, occurrences: Sequence[FrameOccurrence], shots: list[range]
    ) -> Iterator[tuple[FrameOccurrence, range]]:
        """Yields the occurrences, best first, with the frames through which to follow them."""
        taken: set[range] = set()
        for one in occurrences:
            touched = [shot for shot in shots if shot.start < one.end and one.start < shot.stop]
            if not self.whole_video:
                yield one, range(one.start, one.end)
            elif touched and taken.isdisjoint(touched):
                taken.update(touched)
                yield one, range(touched[0].start, touched[-1].stop)

    def _with_tubes(self, occurrence: FrameOccurrence, tubes: list[Tube]) -> FrameOccurrence:
        """The event lasts no longer than any of its objects is seen."""
        start = max(min((tube.start for tube in tubes), default=0), occurrence.start)
        end = min(max((tube.end for tube in tubes), default=occurrence.end), occurrence.end)
        return dataclasses.replace(occurrence, start=start, end=end, tubes=tuple(tubes))


def _sureness(tube: Tube, tubes: Sequence[Tube], sampled: np.ndarray) -> np.ndarray:
    """[frames] is positive where a model saw the object, and lower where it overlaps its like."""
    frames = np.arange(tube.start, tube.end)
    sure = np.isin(frames, sampled) * 1.0 if tube.confidence is None else tube.confidence
    sure = (sure if sure.any() else np.ones(len(frames))) * tube.present
    for other in tubes:
        if other is not tube and other.position_id == tube.position_id:
            sure = sure * (1.01 - boxes.iou(tube.boxes_xyxy, other.boxes_at(frames)))
    return sure


def _targets(tube: Tube, sure: np.ndarray, frames: range, shots: list[range]) -> Iterator[Target]:
    """A mask is never carried across a cut, so each shot is prompted with its own boxes."""
    seen = tube.start + np.flatnonzero(sure)
    for shot in shots:
        reach = range(max(shot.start, frames.start), min(shot.stop, frames.stop))
        if len(keys := seen[slice(*seen.searchsorted([reach.start, reach.stop]))]):
            guide = dict(zip(keys.tolist(), tube.boxes_at(keys), strict=True))
            parts = np.array_split(keys, min(_PROMPTS, len(keys)))
            surest = (int(part[sure[part - tube.start].argmax()]) for part in parts)
            yield Target(reach, range(tube.start, tube.end), {n: guide[n] for n in surest}, guide)


def _is_duplicate(tube: Tube, earlier: Tube) -> bool:
    """A model may have given one object two tubes, one after the other."""
    frames = tube.start + np.flatnonzero(tube.present)
    ious = boxes.iou(tube.boxes_at(frames), earlier.boxes_at(frames))
    return tube.position_id == earlier.position_id and np.mean(ious >= _DUPLICATE_IOU) > 0.5
