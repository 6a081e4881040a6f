"""Detects in further frames where objects meet or move fast, and links their tracks again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from omnistvg_jax.models.zero_shot import doubts, identities
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.ops import boxes, colours

# A crop is half as large again as its box. Its middle is the object, and its rim the background.
_CROP_SIDE, _CROP_SCALE = 24, 1.5
_RADII = (
    np.abs(np.indices((_CROP_SIDE,) * 2).reshape(2, -1) / (_CROP_SIDE - 1) - 0.5) * 2 * _CROP_SCALE
)
_MIDDLE, _RIM = (1 - _RADII**2).clip(0).prod(0), (_RADII.max(0) > 1.1) * 1.0


class _Request(NamedTuple):
    doubt: float  # A multiple of what is tolerated.
    reason: str
    frame: int


class CloseLook:
    """The extra frames of one span of one sentence, which its phrases share."""

    def __init__(self, phrases: Sequence[PhraseDetections], timesteps: range) -> None:
        self._phrases, self._timesteps, self._video = phrases, timesteps, phrases[0].video
        self._frames = self._video.frame_ids[timesteps.start : timesteps.stop]
        start, end = self._video.timeline.frame_span(timesteps)
        self._ends = start, end - 1
        self._budgets = {
            "passing": THRESHOLDS.passing_budget * len(timesteps) + THRESHOLDS.spare_frames,
            "motion": THRESHOLDS.motion_budget * len(timesteps),
        }

    def relink(self, phrase: PhraseDetections, chosen: Sequence[Track]) -> list[Track] | None:
        """Returns all of a phrase's tracks by frame number, or None if the chosen are not in doubt.

        It halves the doubtful intervals, the worst first, until none is left or a budget is spent.
        """
        tracks = list(map(phrase.by_frame, chosen))
        wanted = {id_ for track in tracks for id_ in track.ids()}
        others = map(phrase.by_frame, phrase.tracks(self._timesteps))
        tracks += [track for track in others if wanted.isdisjoint(track.ids())]
        relinked = None
        while True:
            requests = sorted(self._requests(tracks, wanted), reverse=True)
            if not self._add_frames(requests) and (relinked is not None or not requests):
                return relinked
            tracks = relinked = identities.link(self._detect(phrase, n) for n in self._frames)

    def _add_frames(self, requests: list[_Request]) -> bool:
        new = set()
        for _, reason, frame in requests:
            if frame not in new and frame not in self._frames and self._budgets[reason] >= 1:
                self._budgets[reason] -= 1
                new.add(frame)
        self._video.detect_in(sorted(new), self._phrases[0].detector)
        self._frames = np.union1d(self._frames, np.array(list(new), int))
        return bool(new)

    def _requests(self, tracks: list[Track], wanted: set[tuple[int, int]]) -> Iterator[_Request]:
        chosen = [track for track in tracks if not wanted.isdisjoint(track.ids())]
        least = THRESHOLDS.rival_score * min((track.scores.max() for track in chosen), default=0)
        rivals = [track for track in tracks if track.scores.max() >= least]
        firsts, lasts = (np.array([rival.timesteps[side] for rival in rivals]) for side in (0, -1))
        for track in chosen:
            near = np.flatnonzero((firsts <= track.timesteps[-1]) & (lasts >= track.timesteps[0]))
            others = [rivals[n] for n in near if doubts.are_two_objects(track, rivals[n])]
            yield from self._requests_of(track, others)

    def _requests_of(self, track: Track, rivals: list[Track]) -> Iterator[_Request]:
        first, last = self._frames.searchsorted(track.timesteps[[0, -1]])
        if len(frames := self._frames[max(first - 1, 0) : last + 2]) < 2:
            return
        times = self._video.video.times
        seconds = np.diff(times[frames]).clip(1e-3)
        can_halve = (np.diff(frames) > 1) & (seconds > THRESHOLDS.closest_seconds)
        found = [("motion", doubts.motion(track, frames, seconds) / THRESHOLDS.max_error)]
        for rival in rivals:
            passing = doubts.passing(track, rival, frames, seconds)
            found.append(("passing", passing / THRESHOLDS.max_passing))
        for reason, doubt in found:
            for n in np.flatnonzero((doubt > 1) & can_halve):
                yield _Request(doubt[n], reason, int(frames[n] + frames[n + 1]) // 2)
        # A tube stands still from the span's ends to the nearest frames, even if its object moves.
        for side, speed in zip((0, -1), doubts.end_speeds(track, frames, seconds), strict=True):
            error = speed * abs(times[self._ends[side]] - times[frames[side]]) / 2
            if track.timesteps[side] == self._frames[side] and error > THRESHOLDS.max_error:
                yield _Request(error / THRESHOLDS.max_error, "motion", self._ends[side])

    def _detect(self, phrase: PhraseDetections, frame: int) -> identities.DetectedFrame:
        patches, image = self._video.detections_at(frame)
        best = np.max([other.query_logits(patches) for other in self._phrases], 0)
        found, appearance = phrase.candidates(patches, frame, best)
        histograms = [_object_colours(image, box) for box in found.boxes_cxcywh]
        looks = appearance, np.reshape(histograms, (-1, colours.BINS))
        return identities.DetectedFrame(self._video.video.times[frame], found, *looks)


def _object_colours(image: Image.Image, cxcywh: np.ndarray) -> np.ndarray:
    """Returns the histogram of a box's middle, less the colours that surround the box."""
    xyxy = boxes.to_xyxy(cxcywh * [1, 1, _CROP_SCALE, _CROP_SCALE]) * np.tile(image.size, 2)
    crop = image.transform((_CROP_SIDE,) * 2, Image.Transform.EXTENT, xyxy.tolist())
    pixels = np.asarray(crop).reshape(-1, 3)
    inside, around = (colours.histogram(pixels, weights) for weights in (_MIDDLE, _RIM))
    return identities.unit(inside**3 / (inside**2 + around**2 + 1e-9))
