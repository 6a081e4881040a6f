"""Chooses what to blur. A miss shows someone, so every rule here errs on the large side.

Tubes alone would leave out faint objects, and all the time outside the event. So the detector's
boxes for the same kinds of object are blurred too, down to a low score.
"""

import collections
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit

from omnistvg_jax.core import progress
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language import parser
from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.zero_shot.checks import object_name
from omnistvg_jax.models.zero_shot.detection import PROMPT
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.detector import Detector

_FPS = 2.0  # The engine's default, so that its features serve.
_RELATIVE_SCORE = 0.15  # A detection counts from this fraction of its noun's best in the frame...
_SCORE_RANGE = 0.02, 0.04  # ...within these bounds.
_MARGIN = 0.25  # Added on each side of a box, as a fraction of the square root of its area.
_DRIFT = 1.0  # Added to that for each second since the object was seen, as it may have moved.
_HELD_SECONDS = 1.0  # For this long before and after a tube shows its object, it is blurred too.
_SAME_IOU = 0.5  # From this overlap, a detection is of a tube's object.
_PART_INSIDE = 0.8  # A weak detection that lies this far inside a spared object is a part of it.
_PART_SCORE = 0.5  # Weak is below this fraction of the score of that object's own detection.


class Regions:
    """The boxes to blur in each frame of a part of a video."""

    def __init__(
        self,
        video: Video,
        prediction: Grounding,
        sentence: str,
        spared: Sequence[Tube],
        detector: Detector,
        *,
        others: bool,
    ) -> None:
        """Covers the sentence's objects or, with `others`, all people, except the `spared`."""
        self._video, self._spared = video, spared
        self._frames = prediction.part or range(video.num_frames)
        self._tubes = [t for t in prediction.all_tubes if not any(t is one for one in spared)]
        # The numbers of objects that the sentence states, by noun and then by word position.
        self._counts: dict[str, dict[int, int | None]] = collections.defaultdict(dict)
        for mention in parser.parse_sentence(sentence, verified=True).mentions:
            self._counts[object_name(mention)][mention.phrase.position] = mention.phrase.count
        if others:  # Of the things, only those that are spared have others of their kind blurred.
            positions = {tube.position_id for tube in spared}
            kinds = [noun for noun, counts in self._counts.items() if positions & counts.keys()]
            nouns = ["person", *kinds]
            positions.update(*(self._counts[noun] for noun in nouns))
            self._tubes = [tube for tube in self._tubes if tube.position_id in positions]
            self._counts = {noun: {} for noun in nouns}
        self._all_tubes = prediction.all_tubes
        sampled = (
            sampling.shared_frames_at_rate(video.part(self._frames), _FPS) + self._frames.start
        )
        self._sampled = np.unique([self._frames[0], *sampled, self._frames[-1]])
        self._detections = DiskBackedList(self._detect(detector))

    @property
    def is_empty(self) -> bool:
        return not (self._tubes or any(map(len, self._detections.read())))

    def at(self, frame: int) -> np.ndarray:
        """Returns [N, 4] xyxy pixels, which may reach outside the frame."""
        times, row = self._video.times, int(self._sampled.searchsorted(frame))
        near = slice(max(row - 1, 0), row + 1 + (self._sampled[row] == frame))
        seen = list(zip(self._sampled[near], self._detections[near], strict=True))
        first, last = self._video.frame_at(times[frame] + np.array([-1, 1]) * _HELD_SECONDS)
        for tube in (tube for tube in self._tubes if tube.start <= last and first < tube.end):
            if tube.shows(frame):
                seen.append((frame, tube.boxes_xyxy[[frame - tube.start]]))
                continue
            for side in np.arange(frame, first - 1, -1), np.arange(frame, last + 1):
                xyxy = tube.boxes_at(side)
                seen += [(side[n], xyxy[[n]]) for n in np.flatnonzero(xyxy.any(1))[:1]]
        return np.vstack([_widened(xyxy, abs(times[frame] - times[n])) for n, xyxy in seen])

    def _detect(self, detector: Detector) -> Iterator[np.ndarray]:
        """Yields [N, 4] for each sampled frame."""
        if not self._counts:
            yield from np.zeros((len(self._sampled), 0, 4))
            return
        texts = detector.embed_texts([PROMPT + noun for noun in self._counts])
        size, frames = [self._video.width, self._video.height] * 2, self._sampled.tolist()
        pictures = self._video.frames(frames)
        shown = progress.bar(pictures, "Finding what to blur", total=len(frames), leave=False)
        for frame, patches in zip(frames, detector.detect(shown), strict=True):
            xyxy, kept = (
                boxes.to_xyxy(patches.boxes_cxcywh) * size,
                np.zeros(len(patches.keys), bool),
            )
            for noun, scores in zip(self._counts, expit(patches.logits(texts)).T, strict=True):
                is_found = scores >= np.clip(_RELATIVE_SCORE * scores.max(), *_SCORE_RANGE)
                if self._has_all(noun, frame):  # The rest are others, which are not to be blurred.
                    own = np.reshape([t.boxes_at(np.array([frame])) for t in self._tubes], (-1, 4))
                    is_found &= (boxes.iou(xyxy[:, None], own) >= _SAME_IOU).any(1)
                kept |= is_found & ~self._is_spared(xyxy, scores, frame)
            yield xyxy[kept]

    def _has_all(self, noun: str, frame: int) -> bool:
        """Tells whether tubes show as many such objects as the sentence states, if it does."""
        shown = collections.Counter(t.position_id for t in self._all_tubes if t.shows(frame))
        counts = self._counts[noun].items()
        return bool(counts) and all(n and shown[position] >= n for position, n in counts)

    def _is_spared(self, xyxy: np.ndarray, scores: np.ndarray, frame: int) -> np.ndarray:
        is_spared = np.zeros(len(xyxy), bool)
        for box in (t.boxes_xyxy[frame - t.start] for t in self._spared if t.shows(frame)):
            is_same = boxes.iou(xyxy, box) >= _SAME_IOU
            is_inside = boxes.iou(xyxy, xyxy.clip(np.tile(box[:2], 2), np.tile(box[2:], 2)))
            is_weak = scores < _PART_SCORE * scores[is_same].max(initial=0)
            is_spared |= is_same | ((is_inside >= _PART_INSIDE) & is_weak)
        return is_spared


def _widened(xyxy: np.ndarray, seconds: float) -> np.ndarray:
    sizes = np.sqrt((xyxy[:, 2:] - xyxy[:, :2]).prod(1, keepdims=True))
    return xyxy + sizes * (_MARGIN + _DRIFT * seconds) * [-1, -1, 1, 1]
