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
        if len(prediction.moments):
            notes = *prediction.notes, "This model finds no objects, so there are no masks."
            return dataclasses.replace(prediction, notes=notes)
        if not prediction.all_tubes:
            return prediction
        shots, sampled = shot_boundaries.find_shots(video), np.array(prediction.sampled, int)
        objects = [self._objects(one, shots, sampled) for one in prediction.occurrences]
        planned = sum(t.num_expected for some in objects for _, targets in some for t in targets)
        is_gained = np.zeros(video.num_frames, bool)  # The frames that occurrences have grown over.
        done = []
        with self.tracker.job(video, planned) as job:
            for one, its_objects in zip(prediction.occurrences, objects, strict=True):
                if is_gained[one.start : one.end].mean() <= 0.5:
                    done.append(refined := self._with_tubes(one, job.follow(its_objects)))
                    first = min([one.start, *(tube.start for tube in refined.tubes)])
                    stop = max([one.end, *(tube.end for tube in refined.tubes)])
                    is_gained[first : one.start] = is_gained[one.end : stop] = True
        failed = dict.fromkeys(t.phrase for one in done for t in one.tubes if t.masks is None)
        failures = (f'No mask was found for "{phrase}"; it keeps its boxes.' for phrase in failed)
        notes = *prediction.notes, *failures
        return dataclasses.replace(prediction.with_occurrences(done), notes=notes)

    def _objects(
        self, one: FrameOccurrence, shots: list[range], sampled: np.ndarray
    ) -> list[tuple[Tube, list[Target]]]:
        """Returns each tube with its targets. An open end lets them go on to the nearest cut."""
        touched = [shot for shot in shots if shot.start < one.end and one.start < shot.stop]
        start = touched[0].start if one.open_ends[0] or self.whole_video else one.start
        stop = touched[-1].stop if one.open_ends[1] or self.whole_video else one.end
        frames, objects = range(start, stop), []
        for tube in one.tubes:
            expected = frames if self.whole_video else range(tube.start, tube.end)
            sure = _sureness(tube, one.tubes, sampled)
            objects.append((tube, list(_targets(tube, sure, frames, expected, touched))))
        return objects

    def _with_tubes(self, one: FrameOccurrence, followed: list[Tube]) -> FrameOccurrence:
        """An open end moves to where the first of the words loses its last object."""
        tubes: list[Tube] = []
        for old, new in zip(one.tubes, followed, strict=True):
            new = new if len(new.within(range(one.start, one.end)).boxes_xyxy) else old
            if not any(_is_duplicate(new, other) for other in tubes):
                tubes.append(new)
        if not tubes:
            return one
        words = [[tube for tube in tubes if tube.position_id == t.position_id] for t in tubes]
        start = max(min(tube.start for tube in word) for word in words)
        end = min(max(tube.end for tube in word) for word in words)
        start = min(start, one.start) if one.open_ends[0] else one.start
        end = max(end, one.end) if one.open_ends[1] else one.end
        if not self.whole_video:
            tubes = [tube.within(range(start, end)) for tube in tubes]
        # The event lasts no longer than any of its objects is seen.
        start = max(start, min(tube.start for tube in tubes))
        end = min(end, max(tube.end for tube in tubes))
        return dataclasses.replace(one, start=start, end=end, tubes=tuple(tubes))


def _sureness(tube: Tube, tubes: Sequence[Tube], sampled: np.ndarray) -> np.ndarray:
    """[frames] is positive where a model saw the object, and lower where it overlaps its like."""
    frames = np.arange(tube.start, tube.end)
    sure = np.isin(frames, sampled) * 1.0 if tube.confidence is None else tube.confidence
    sure = (sure if sure.any() else np.ones(len(frames))) * tube.present
    for other in tubes:
        if other is not tube and other.position_id == tube.position_id:
            sure = sure * (1.01 - boxes.iou(tube.boxes_xyxy, other.boxes_at(frames)))
    return sure


def _targets(
    tube: Tube, sure: np.ndarray, frames: range, expected: range, shots: list[range]
) -> Iterator[Target]:
    """A mask is never carried across a cut, so each shot is prompted with its own boxes."""
    seen = tube.start + np.flatnonzero(sure)
    for shot in shots:
        reach = range(max(shot.start, frames.start), min(shot.stop, frames.stop))
        if len(keys := seen[slice(*seen.searchsorted([reach.start, reach.stop]))]):
            guide = dict(zip(keys.tolist(), tube.boxes_at(keys), strict=True))
            parts = np.array_split(keys, min(_PROMPTS, len(keys)))
            surest = (int(part[sure[part - tube.start].argmax()]) for part in parts)
            yield Target(reach, expected, {n: guide[n] for n in surest}, guide)


def _is_duplicate(tube: Tube, earlier: Tube) -> bool:
    """A model may have given one object two tubes, one after the other."""
    frames = tube.start + np.flatnonzero(tube.present)
    ious = boxes.iou(tube.boxes_at(frames), earlier.boxes_at(frames))
    return tube.position_id == earlier.position_id and 2 * np.sum(ious >= _DUPLICATE_IOU) > len(
        ious
    )
