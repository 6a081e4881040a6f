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
        done, notes = list[FrameOccurrence](), list(prediction.notes)
        is_gained = np.zeros(video.num_frames, bool)  # The frames that occurrences have grown over.
        planned = sum(
            len(_touched(shots, one)) * len(one.tubes)
            if self.whole_video
            else sum(len(tube.boxes_xyxy) for tube in one.tubes)
            for one in prediction.occurrences
        )
        with self.tracker.job(video, planned) as job:
            for one in prediction.occurrences:
                if is_gained[one.start : one.end].mean() > 0.5:
                    continue
                frames, objects = self._reach(one, shots), []
                for tube in one.tubes:
                    expected = frames if self.whole_video else range(tube.start, tube.end)
                    sure = _sureness(tube, one.tubes, sampled)
                    objects.append((tube, list(_targets(tube, sure, frames, expected, shots))))
                tubes: list[Tube] = []
                for tube, new in zip(one.tubes, job.follow(objects), strict=True):
                    if not len(new.boxes_xyxy):
                        notes.append(f'No mask was found for "{tube.phrase}"; it keeps its boxes.')
                        new = tube
                    if not any(_is_duplicate(new, other) for other in tubes):
                        tubes.append(new)
                done.append(refined := self._with_tubes(one, tubes))
                first, stop = (
                    (frames.start, frames.stop)
                    if self.whole_video
                    else (refined.start, refined.end)
                )
                is_gained[first : one.start] = is_gained[one.end : stop] = True
        return dataclasses.replace(prediction.with_occurrences(done), notes=tuple(notes))

    def _reach(self, one: FrameOccurrence, shots: list[range]) -> range:
        """Returns the frames through which an occurrence's objects may be followed."""
        whole, (opens, closes) = _touched(shots, one), one.open_ends
        start = whole.start if opens or self.whole_video else one.start
        stop = whole.stop if closes or self.whole_video else one.end
        return range(start, stop)

    def _with_tubes(self, one: FrameOccurrence, tubes: list[Tube]) -> FrameOccurrence:
        """An open end moves to where the first of the words loses its last object."""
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


def _touched(shots: list[range], one: FrameOccurrence) -> range:
    """Returns the frames of the shots that an occurrence lies in."""
    touched = [shot for shot in shots if shot.start < one.end and one.start < shot.stop]
    return range(touched[0].start, touched[-1].stop)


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
    return tube.position_id == earlier.position_id and np.mean(ious >= _DUPLICATE_IOU) > 0.5
