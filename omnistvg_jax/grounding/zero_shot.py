"""The engine that needs no training: it detects the named objects and links the detections."""

import dataclasses
import itertools

import numpy as np

from omnistvg_jax import limits, progress
from omnistvg_jax.annotations import Tube
from omnistvg_jax.errors import UserError
from omnistvg_jax.extractors import hub
from omnistvg_jax.extractors.detector import Detector, Patches
from omnistvg_jax.grounding import phrases
from omnistvg_jax.grounding.engine import Found
from omnistvg_jax.grounding.phrases import Phrase
from omnistvg_jax.grounding.spool import Spool
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import boxes, linking, tracking

_NOTE = (
    "Zero-shot engine (OWL-ViT), not OmniTube: it finds when the named objects are in view, and "
    "does not understand verbs."
)
# Tuned on real clips' training split (docs/results.md).
_PROMPT = "a photo of a "
_PRESENT = 0.12  # The score that an object must reach somewhere in the video.
_IN_VIEW, _SURE = (
    0.25,
    0.35,
)  # Shares of an object's peak score: for the span, and to start a track.
_WEAKEST = 0.3  # The share of that second threshold that continues a track.
_OVERLAP = 0.4
_CUT = 3.0  # How many times the usual change between two frames makes a cut.
_MOST_CANDIDATES = 100


@dataclasses.dataclass(frozen=True)
class Watched:
    video: Video
    frame_ids: np.ndarray
    patches: Spool[Patches]


class ZeroShot:
    def __init__(self, source: str, fps: float) -> None:
        self._detector, self._fps = Detector(source), fps
        self.identity: object = [hub.identity(source), fps]

    def check(self, sentence: str) -> None:
        if not (named := phrases.find_phrases(sentence)):
            raise UserError(
                "The sentence names no object that could be recognised. Mark the objects, as in "
                '"[a woman] plays with [two dogs]".'
            )
        limits.check(
            sum(p.count or 1 for p in named), limits.OBJECTS, "The sentence has {} objects"
        )

    def watch(self, video: Video) -> Watched:
        count = int(np.clip(round(video.duration * self._fps), 1, 100 * video.num_frames))
        frame_ids = np.unique(video.frame_at((np.arange(count) + 0.5) * video.duration / count))
        frames = progress.bar(
            video.frames(frame_ids), "Detecting", total=len(frame_ids), leave=False, unit="frame"
        )
        return Watched(video, frame_ids, Spool(map(self._detector.patches, frames)))

    def ground(self, watched: Watched, sentence: str) -> Found:
        named = [phrase for phrase in phrases.find_phrases(sentence) if phrase.count != 0]
        kinds: dict[str, list[Phrase]] = {}  # "A dog chases another dog" is one search for two.
        for phrase in named:
            kinds.setdefault(phrase._query, []).append(phrase)
        if not kinds:
            return Found(0, 0, [], [_NOTE])
        queries = self._detector.queries([_PROMPT + text for text in kinds])
        peaks = np.array([_scores(p, queries).max(0) for p in watched.patches.read()])
        # The detector's scores differ tenfold between objects, so each sets its own scale.
        typical, seen = np.sort(peaks, axis=0)[-3:].mean(0), peaks.max(0) >= _PRESENT
        if not seen.any():
            return Found(0, 0, [], [_NOTE, *_shortfalls(named, [])])
        samples = _span(peaks[:, seen] / (_IN_VIEW * typical[seen]))
        event, tubes = _Event(watched, samples, _snapped(watched, samples)), []
        for kind, own in itertools.compress(enumerate(kinds.values()), seen):
            threshold = _SURE * typical[kind]
            tracks = event.track(queries, kind, threshold)
            for phrase, track in _share_out(tracks, own, len(samples)):
                tubes.append(event.tube(track, phrase, threshold))
        return Found(*event.frames, tubes, [_NOTE, *_shortfalls(named, tubes)])


@dataclasses.dataclass(frozen=True)
class _Event:
    watched: Watched
    samples: range
    frames: tuple[int, int]

    def track(self, queries: np.ndarray, kind: int, threshold: float) -> list[tracking.Track]:
        part, watched = slice(self.samples.start, self.samples.stop), self.watched
        times = watched.video.times[watched.frame_ids[part]]
        return tracking.link(
            _detect(seconds, patches, _scores(patches, queries)[:, kind] / threshold)
            for seconds, patches in zip(times, watched.patches.read(part), strict=True)
        )

    def tube(self, track: tracking.Track, phrase: Phrase, threshold: float) -> Tube:
        video, ids = self.watched.video, self.watched.frame_ids
        samples = self.samples.start + np.array(track.samples)
        start, end = linking.covered_frames(ids, samples[0], samples[-1], video.num_frames)
        start = self.frames[0] if samples[0] == self.samples[0] else start
        end = self.frames[1] if samples[-1] == self.samples[-1] else end
        size, cxcywh = (video.width, video.height), np.array(track.boxes_cxcywh)
        xyxy = linking.pixel_boxes(size, ids[samples], cxcywh, start, end)
        score = round(float(np.mean(track.strengths) * threshold), 4)
        return Tube(phrase.position, start, xyxy, phrase=phrase.text, score=score)


def _scores(patches: Patches, queries: np.ndarray) -> np.ndarray:
    """A patch counts only for the phrase that fits it best."""
    scores = patches.scores(queries)
    return np.where(scores == scores.max(1, keepdims=True), scores, 0)


def _span(strengths: np.ndarray) -> range:
    """Returns the run of samples with the most evidence for all of the objects [T, kinds]."""
    evidence = np.log(strengths.clip(0.3, 2))
    together = evidence.min(1) if (evidence.min(1) > 0).any() else evidence.max(1)
    first, last = linking.best_span(np.zeros((len(evidence), 2)), together)
    return range(first, last + 1)


def _snapped(watched: Watched, samples: range) -> tuple[int, int]:
    """Returns the span's frames. An end moves to a cut, if one lies between its two samples."""
    video, ids = watched.video, watched.frame_ids
    edges = list(linking.covered_frames(ids, samples[0], samples[-1], video.num_frames))
    for side, after in enumerate((samples.start, samples.stop)):
        if 0 < after < len(ids):
            between = range(ids[after - 1], ids[after] + 1)
            small = itertools.islice(video.frames(between, (18, 32)), len(between))
            changes = [np.abs(a.astype(int) - b).mean() for a, b in itertools.pairwise(small)]
            if max(changes) > _CUT * (np.median(changes) + 2):
                edges[side] = between[int(np.argmax(changes)) + 1]
    return edges[0], edges[1]


def _detect(seconds: float, patches: Patches, strengths: np.ndarray) -> tracking.Detections:
    order = np.argsort(-strengths)[:_MOST_CANDIDATES]
    order = order[strengths[order] > _WEAKEST]
    order = order[boxes.suppress(boxes.to_xyxy(patches.boxes_cxcywh[order]), _OVERLAP, len(order))]
    looks = patches.keys[order] / np.linalg.norm(patches.keys[order], axis=1, keepdims=True)
    cxcywh = patches.boxes_cxcywh[order].clip(min=1e-4)
    return tracking.Detections(seconds, cxcywh, strengths[order], looks)


def _share_out(
    tracks: list[tracking.Track], own: list[Phrase], samples: int
) -> list[tuple[Phrase, tracking.Track]]:
    """Gives each phrase as many tracks as it counts, and an open one all that are convincing."""
    counted = [phrase for phrase in own for _ in range(phrase.count or 0)]
    uncounted = [phrase for phrase in own if phrase.count is None]
    if not uncounted:
        return list(zip(counted, tracking.join(tracks, len(counted)), strict=False))
    ranked = sorted(tracks, key=lambda track: -sum(track.strengths))
    sure = [t for t in ranked if sum(t.strengths) >= 0.3 * min(samples, 10)] or ranked[:1]
    owners = itertools.chain(counted, itertools.repeat(uncounted[0]))
    return list(zip(owners, sure[: limits.OBJECTS], strict=False))


def _shortfalls(named: list[Phrase], tubes: list[Tube]) -> list[str]:
    notes = []
    for phrase in named:
        found = sum(tube.position_id == phrase.position for tube in tubes)
        if found < (phrase.count or 1):
            notes.append(
                f'Found only {found} for "{phrase.text}".'
                if found
                else f'Not found: "{phrase.text}".'
            )
    return notes
