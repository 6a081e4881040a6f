"""The engine that needs no training: it detects the named objects and links the detections."""

import dataclasses
import itertools

import numpy as np
import tqdm

from omnistvg_jax import limits
from omnistvg_jax.annotations import Tube
from omnistvg_jax.errors import UserError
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
P = dict(
    floor=0.05,
    rel=0.35,
    weak=0.4,
    open=0.3,
    nms=0.4,
    templates=("{}", "a photo of a {}"),
    cut=3.0,
    inside=0.8,
)
_MOST_CANDIDATES = 100


@dataclasses.dataclass(frozen=True)
class Watched:
    video: Video
    frame_ids: np.ndarray
    patches: Spool[Patches]


class ZeroShot:
    def __init__(self, source: str, fps: float) -> None:
        self._detector, self._fps = Detector(source), fps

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
        frames = tqdm.tqdm(
            video.frames(frame_ids), "Detecting", len(frame_ids), False, unit="frame", disable=None
        )
        return Watched(video, frame_ids, Spool(map(self._detector.patches, frames)))

    def ground(self, watched: Watched, sentence: str) -> Found:
        named = [phrase for phrase in phrases.find_phrases(sentence) if phrase.count != 0]
        kinds: dict[str, list[Phrase]] = {}  # "A dog chases another dog" is one search for two.
        for phrase in named:
            kinds.setdefault(phrase._query, []).append(phrase)
        if not kinds:
            return Found(0, 0, [], [_NOTE])
        queries = np.stack([self._query(text) for text in kinds])
        peaks = np.array([_scores(p, queries).max(0) for p in watched.patches.read()])
        thresholds = np.maximum(P["rel"] * _typical_peak(peaks), P["floor"])
        seen = (peaks >= thresholds).any(0)
        tubes: list[Tube] = []
        start = end = 0
        if seen.any():
            first, last = _span(peaks[:, seen] / thresholds[seen])
            start, end = _snapped(watched, first, last)
            for kind in np.flatnonzero(seen):
                own = list(kinds.values())[kind]
                frames = (
                    _detect(watched.video.times[frame], patches, queries, kind, thresholds[kind])
                    for frame, patches in zip(
                        watched.frame_ids[first:],
                        watched.patches.read(slice(first, last + 1)),
                        strict=False,
                    )
                )
                for phrase, track in _share_out(tracking.link(frames), own, last + 1 - first):
                    tubes.append(
                        _tube(watched, track, phrase, thresholds[kind], first, last, start, end)
                    )
        return Found(start, end, tubes, [_NOTE, *_shortfalls(named, tubes)])

    def _query(self, text: str) -> np.ndarray:
        mean = self._detector.queries([t.replace("{}", text) for t in P["templates"]]).mean(0)
        return mean / np.linalg.norm(mean)


def _scores(patches: Patches, queries: np.ndarray) -> np.ndarray:
    """A patch counts only for the phrase that fits it best."""
    scores = patches.scores(queries)
    return np.where(scores == scores.max(1, keepdims=True), scores, 0)


def _typical_peak(peaks: np.ndarray) -> np.ndarray:
    """The detector's scores differ tenfold between objects, so each sets its own scale."""
    return np.sort(peaks, axis=0)[-3:].mean(0)


def _span(strengths: np.ndarray) -> tuple[int, int]:
    """Returns the run of samples with the most evidence for all of the objects [T, kinds]."""
    evidence = np.log(strengths.clip(0.3, 2))
    together = evidence.min(1) if (evidence.min(1) > 0).any() else evidence.max(1)
    return linking.best_span(np.zeros((len(evidence), 2)), together)


def _snapped(watched: Watched, first: int, last: int) -> tuple[int, int]:
    """Returns the span's frames. An end moves to a cut, if one lies between its two samples."""
    video, ids = watched.video, watched.frame_ids
    edges = list(linking.covered_frames(ids, first, last, video.num_frames))
    for side, after in enumerate((first, last + 1)):
        if 0 < after < len(ids):
            between = range(ids[after - 1], ids[after] + 1)
            small = itertools.islice(video.frames(between, (18, 32)), len(between))
            changes = [np.abs(a.astype(int) - b).mean() for a, b in itertools.pairwise(small)]
            if max(changes) > P["cut"] * (np.median(changes) + 2):
                edges[side] = between[int(np.argmax(changes)) + 1]
    return edges[0], edges[1]


def _detect(
    seconds: float, patches: Patches, queries: np.ndarray, kind: int, threshold: float
) -> tracking.Detections:
    strengths = _scores(patches, queries)[:, kind] / threshold
    order = np.argsort(-strengths)[:_MOST_CANDIDATES]
    order = order[strengths[order] > P["weak"]]
    xyxy = boxes.to_xyxy(patches.boxes_cxcywh[order])
    kept = boxes.suppress(xyxy, P["nms"], _MOST_CANDIDATES)
    order, xyxy = order[kept], xyxy[kept]
    # A weaker box inside a stronger one is a part of it, and one around it is a group.
    low, high = (
        np.maximum(xyxy[:, None, :2], xyxy[:, :2]),
        np.minimum(xyxy[:, None, 2:], xyxy[:, 2:]),
    )
    areas = patches.boxes_cxcywh[order, 2:].prod(1)
    nested = (high - low).clip(min=0).prod(-1) > P["inside"] * np.minimum(areas[:, None], areas)
    order = order[~np.tril(nested, -1).any(1)]
    looks = patches.keys[order] / np.linalg.norm(patches.keys[order], axis=1, keepdims=True)
    return tracking.Detections(
        seconds, patches.boxes_cxcywh[order].clip(min=1e-4), strengths[order], looks
    )


def _share_out(
    tracks: list[tracking.Track], own: list[Phrase], samples: int
) -> list[tuple[Phrase, tracking.Track]]:
    """Gives each phrase as many tracks as it counts, and an open one all that are convincing."""
    counted = [phrase for phrase in own for _ in range(phrase.count or 0)]
    uncounted = [phrase for phrase in own if phrase.count is None]
    if not uncounted:
        return list(zip(counted, tracking.join(tracks, len(counted)), strict=False))
    ranked = sorted(tracks, key=lambda track: -sum(track.strengths))
    sure = [t for t in ranked if sum(t.strengths) >= P["open"] * min(samples, 10)] or ranked[:1]
    owners = itertools.chain(counted, itertools.repeat(uncounted[0]))
    return list(zip(owners, sure[: limits.OBJECTS], strict=False))


def _tube(
    watched: Watched,
    track: tracking.Track,
    phrase: Phrase,
    threshold: float,
    first: int,
    last: int,
    start: int,
    end: int,
) -> Tube:
    video, samples = watched.video, first + np.array(track.samples)
    begin, stop = linking.covered_frames(
        watched.frame_ids, samples[0], samples[-1], video.num_frames
    )
    begin, stop = start if samples[0] == first else begin, end if samples[-1] == last else stop
    frame_ids, size = watched.frame_ids[samples], (video.width, video.height)
    xyxy = linking.pixel_boxes(size, frame_ids, np.array(track.boxes_cxcywh), begin, stop)
    score = round(float(np.mean(track.strengths) * threshold), 4)
    return Tube(phrase.position, begin, xyxy, phrase=phrase.text, score=score)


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
