"""The engine that needs no training: it detects the named objects and links the detections."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from omnistvg_jax.core import limits, progress
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language import phrases
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.media import sampling
from omnistvg_jax.media.sampling import Sampled
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.base import Engine, Passes
from omnistvg_jax.ops import boxes, linking, tracking
from omnistvg_jax.pretrained import hub
from omnistvg_jax.pretrained.detector import Detector, Patches

# Tuned on real clips' training split (docs/results.md).
_PROMPT = "a photo of a "
_PRESENT = 0.12  # The score that an object must reach somewhere in the video.
# Shares of an object's peak score: for the span, and to start a track.
_IN_VIEW, _SURE = 0.25, 0.35
_WEAKEST = 0.3  # The share of that second threshold that continues a track.
_OVERLAP = 0.4
_CUT = 3.0  # How many times the usual change between two frames makes a cut.
_MOST_CANDIDATES = 100


class ZeroShot(Engine):
    """Its network sees one frame at a time, while it watches, so it needs no passes."""

    NAME = (
        "Zero-shot engine (OWL-ViT), not OmniTube: it finds when the named objects are in view, "
        "and does not understand verbs."
    )

    def __init__(self, source: str, fps: float) -> None:
        self._source, self._detector, self._fps = source, Detector(source), fps

    def identity(self) -> object:
        return [hub.identity(self._source), self._fps]

    def check(self, sentence: str) -> None:
        if not (named := phrases.find_phrases(sentence)):
            raise UserError(
                "The sentence names no object that could be recognised. Mark the objects, as in "
                '"[a woman] plays with [two dogs]".'
            )
        count = sum(phrase.count or 1 for phrase in named)
        limits.check(count, limits.OBJECTS, "The sentence has {} objects")

    def watch(self, video: Video, most: int) -> Sampled:
        def choose(video: Video) -> np.ndarray:
            count = int(np.clip(round(video.duration * self._fps), 1, 100 * video.num_frames))
            return np.unique(sampling.middles(video, count, video.duration / count))

        def detect(frames: Iterator[np.ndarray]) -> Iterator[Patches]:
            shown = {"total": len(choose(video)), "leave": False, "unit": "frame"}
            return map(self._detector.patches, progress.bar(frames, "Detecting", **shown))

        return sampling.sample(video, choose, detect)

    def ask(self, watched: Sampled, sentence: str) -> tuple[Sampled, str]:
        return watched, sentence

    def decode(self, question: tuple[Sampled, str], passes: Passes) -> Grounding:
        watched, sentence = question
        kinds, caption = phrases.kinds(sentence), phrases.unmarked(sentence)
        if not kinds:
            return Grounding(caption)
        queries = self._detector.queries([_PROMPT + text for text in kinds])
        peaks = np.array([_scores(p, queries).max(0) for p in watched.samples.read()])
        # The detector's scores differ tenfold between objects, so each sets its own scale.
        typical, seen = np.sort(peaks, axis=0)[-3:].mean(0), peaks.max(0) >= _PRESENT
        if not seen.any():
            return Grounding(caption, notes=_shortfalls(sentence, []))
        samples = _span(peaks[:, seen] / (_IN_VIEW * typical[seen]))
        event, tubes = _Event(watched, samples, _snapped(watched, samples)), []
        for kind, own in itertools.compress(enumerate(kinds.values()), seen):
            threshold = _SURE * typical[kind]
            tracks = event.track(queries, kind, threshold)
            for phrase, track in _share_out(tracks, own, len(samples)):
                tubes.append(event.tube(track, phrase, threshold))
        (start, end), notes = event.frames, _shortfalls(sentence, tubes)
        return Grounding(caption, start=start, end=end, tubes=tuple(tubes), notes=notes).moved()


@dataclasses.dataclass(frozen=True)
class _Event:
    watched: Sampled
    samples: range
    frames: tuple[int, int]

    def track(self, queries: np.ndarray, kind: int, threshold: float) -> list[tracking.Track]:
        part, watched = slice(self.samples.start, self.samples.stop), self.watched
        times = watched.video.times[watched.frame_ids[part]]
        return tracking.link(
            _detect(seconds, patches, _scores(patches, queries)[:, kind] / threshold)
            for seconds, patches in zip(times, watched.samples.read(part), strict=True)
        )

    def tube(self, track: tracking.Track, phrase: Phrase, threshold: float) -> Tube:
        video, ids = self.watched.video, self.watched.frame_ids
        samples = self.samples.start + np.array(track.samples)
        start, end = linking.covered_frames(ids, samples, video.num_frames)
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


def _snapped(watched: Sampled, samples: range) -> tuple[int, int]:
    """Returns the span's frames. An end moves to a cut, if one lies between its two samples."""
    video, ids = watched.video, watched.frame_ids
    edges = list(linking.covered_frames(ids, np.array(samples), video.num_frames))
    for side, after in enumerate((samples.start, samples.stop)):
        if 0 < after < len(ids):
            between = range(ids[after - 1], ids[after] + 1)
            small = video.frames(between, (18, 32))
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


def _shortfalls(sentence: str, tubes: list[Tube]) -> tuple[str, ...]:
    notes = []
    for phrase in phrases.find_phrases(sentence):
        found = sum(tube.position_id == phrase.position for tube in tubes)
        if phrase.count != 0 and found < (phrase.count or 1):
            notes.append(
                (f"Found only {found} for" if found else "Not found:") + f' "{phrase.text}".'
            )
    return tuple(notes)
