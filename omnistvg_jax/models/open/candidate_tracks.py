"""Chooses the candidate tracks: those that the engine selected, and the best that it rejected."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from omnistvg_jax.language.parser import Mention
from omnistvg_jax.models.zero_shot import track_features, tracking, weights
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.occurrences import OccurrenceSearch, TrackedOccurrence
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.ops import boxes

_TARGET_RATIO = 3  # The tracks taken for each requested phrase per track taken for anything else.


def collect(search: OccurrenceSearch, best: TrackedOccurrence | None, limit: int) -> list[Track]:
    """Returns the selected tracks in order, then others, up to `limit` tracks in any frame."""
    subject, timesteps = search.phrases[0], search.video.all_timesteps
    # The detector may not know the user's nouns, so it is also asked for any object.
    any_object = Mention(subject.mention.phrase, noun="", query="", description="object")
    phrases = *search.phrases, PhraseDetections(search.video, subject.detector, any_object)
    tracks = [_tracks_in_all_shots(phrase) for phrase in phrases]
    if search.subject_only and tracks[0]:
        reference = search.reference(0, timesteps)
        features = track_features.box_features(subject, tracks[0], timesteps, reference)
        tracks[0] = [tracks[0][n] for n in np.argsort(-weights.logits("shortlist", features))]
    selected = []
    if best:
        for index, scored in best.tracks.items():
            selected += [_extend(one.track, tracks[index], best.timesteps) for one in scored]
    num_targets = 1 if search.subject_only else len(search.phrases)
    ranked = [
        (rank * (1 if index < num_targets else _TARGET_RATIO), track)
        for index, phrase_tracks in enumerate(tracks)
        for rank, track in enumerate(phrase_tracks, 1)
    ]
    ranked.sort(key=lambda pair: pair[0])
    return _add_distinct(selected, (track for _, track in ranked), limit)


def _tracks_in_all_shots(phrase: PhraseDetections) -> list[Track]:
    tracks = (track for shot in phrase.video.shots for track in phrase.tracks(shot))
    return sorted(tracks, key=lambda track: -track.scores.sum())


def _extend(track: Track, longer: Sequence[Track], span: range) -> Track:
    """Follows an object beyond the engine's span, since the network may widen that span."""
    ids = set(track.ids())
    match = max(longer, key=lambda other: len(ids.intersection(other.ids())), default=track)
    if ids.isdisjoint(match.ids()):
        return track
    # A track is longer than the span if a motion or another action has narrowed that span.
    first, last = min(span[0], track.timesteps[0]), max(span[-1], track.timesteps[-1])
    before, after = match[match.timesteps < first], match[match.timesteps > last]
    return tracking.concatenate([before, track, after])


def _add_distinct(selected: list[Track], others: Iterable[Track], limit: int) -> list[Track]:
    """Adds each track that fits in its frames and does not mostly repeat the tracks before it."""
    kept: list[Track] = []
    frame_boxes: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros((0, 4), "f"))
    for index, track in enumerate([*selected, *others]):
        rows = list(zip(track.timesteps.tolist(), boxes.to_xyxy(track.boxes_cxcywh), strict=True))
        if index >= len(selected):
            if any(len(frame_boxes[timestep]) >= limit for timestep, _ in rows):
                continue
            ious = np.array([boxes.iou(frame_boxes[n], box).max(initial=0) for n, box in rows])
            if np.mean(ious > THRESHOLDS.same_object_iou) > 0.5:
                continue
        kept.append(track)
        for timestep, box in rows:
            frame_boxes[timestep] = np.vstack([frame_boxes[timestep], box])
    return kept
