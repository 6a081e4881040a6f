"""Selects the tracks that a phrase refers to, and scores them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

from omnistvg_jax.core import progress
from omnistvg_jax.language import words
from omnistvg_jax.models.zero_shot import track_features, tracking, weights
from omnistvg_jax.models.zero_shot.detailed_features import DESCRIBING, detailed_features
from omnistvg_jax.models.zero_shot.detection import PROMPT, QUERY, PhraseDetections, key_frames
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.track_features import OPPOSITES, ReferenceObject
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.models.zero_shot.weights import TrackFeatures

# Some of the features that measure what the sentence says about an object beyond its noun.
_DESCRIPTION_FEATURES = {*OPPOSITES, "middle", "ordinal", "motion", "relation", "crop_query"}
_DESCRIPTION_FEATURES |= DESCRIBING


class ScoredTrack(NamedTuple):
    track: Track
    presence: float  # The probability that it shows the named kind of object.
    score: float  # The probability that it is also the one that the phrase refers to.


def presence_features(phrase: PhraseDetections, track: Track) -> TrackFeatures:
    # Both models are much surer that someone far away is a person than a man or a woman.
    names = [phrase.mention.query] + ["person"] * (phrase.mention.noun in words.PEOPLE)
    texts = [PROMPT + name for name in names]
    # The detector gives any animal a fair score under any animal's name, so that is discounted.
    *named, animal = phrase.detector_logits(track, [*texts, PROMPT + "animal"])
    crop = phrase.scorer_logits(phrase.embed_crops(track), texts).max(keepdims=True)
    return {"query": np.max(named, keepdims=True), "crop": crop, "animal": np.array([animal])}


def presence(phrase: PhraseDetections, track: Track) -> float:
    """Returns the probability that the track shows the kind of object that the phrase names."""
    if phrase.video.scorer and phrase.mention.noun:
        return float(weights.probabilities("presence", presence_features(phrase, track))[0])
    mean_logit = key_frames(track).logits[:, QUERY].mean()
    return float(expit(mean_logit - logit(THRESHOLDS.detector_only_score)))


def as_reference(
    phrase: PhraseDetections, relation: str, timesteps: range
) -> ReferenceObject | None:
    """Returns a phrase's tracks as the reference object of another phrase, if it has any."""
    if not (tracks := phrase.tracks(timesteps)):
        return None
    features = track_features.box_features(phrase, tracks, timesteps, None)
    return ReferenceObject(relation, tracks, softmax(weights.logits("shortlist", features)))


def shortlist(
    phrase: PhraseDetections,
    tracks: list[Track],
    timesteps: range,
    reference: ReferenceObject | None,
    extra: int = 0,
    *,
    detailed: bool = False,
) -> tuple[list[Track], TrackFeatures]:
    """Crops the likeliest tracks, and returns them with their box and crop features."""
    features = track_features.box_features(phrase, tracks, timesteps, reference)
    seconds = phrase.video.seconds[timesteps[-1]] - phrase.video.seconds[timesteps[0]]
    size = THRESHOLDS.shortlist_size + int(seconds) + extra + detailed
    order = np.argsort(-weights.logits("shortlist", features))[:size]
    best = [tracks[index] for index in order]
    crops = list(map(phrase.embed_crops, progress.without_bar(best, "Ranking tracks")))
    features = {name: values[order] for name, values in features.items()}
    features |= track_features.crop_features(phrase, crops)
    if detailed:
        features |= detailed_features(phrase, best, crops, features, tracks)
    return best, features


def _reorder(
    order: np.ndarray,
    log_probabilities: np.ndarray,
    tracks: list[Track],
    claims_logit: Callable[[Track], float],
    count: int,
) -> np.ndarray:
    """Judges tracks in order, until the next could not be chosen even if it fitted perfectly."""
    judged: list[float] = []
    for index in order[: count + THRESHOLDS.questioned_tracks - 1] if len(order) > count else ():
        if len(judged) >= count and log_probabilities[index] <= sorted(judged)[-count]:
            break
        fit = THRESHOLDS.claims_weight * log_expit(claims_logit(tracks[index]))
        judged.append(log_probabilities[index] + fit)
    best = order[np.argsort(np.negative(judged), kind="stable")]
    return np.concatenate([best, order[len(judged) :]])


def select(
    phrase: PhraseDetections,
    tracks: list[Track],
    timesteps: range,
    reference: ReferenceObject | None,
    count: int | None,
    claims_logit: Callable[[Track], float] | None = None,
    *,
    detailed: bool = False,
) -> list[ScoredTrack]:
    """Returns at most `count` tracks or, if that is None, all that fit the phrase.

    `claims_logit` is a slow judge of a track, which may overturn the order of the best few.
    """
    if count is None:
        minimum = THRESHOLDS.min_track_score * min(len(timesteps), THRESHOLDS.min_track_frames)
        tracks = [track for track in tracks if track.scores.sum() >= minimum] or tracks[:1]
    confidence = 1.0
    needs_ranking = phrase.mention.is_qualified or phrase.best_logits is None or claims_logit
    if tracks and phrase.video.scorer and needs_ranking:
        extra = (count or len(tracks)) - 1
        tracks = tracking.merge_tracks(tracks, len(tracks)) if count else tracks
        tracks, features = shortlist(phrase, tracks, timesteps, reference, extra, detailed=detailed)
        table = weights.DETAILED if detailed else "choice"
        probabilities = weights.probabilities(table, features)
        order = np.argsort(-probabilities)
        fit = weights.logits(table, features, _DESCRIPTION_FEATURES)
        if claims_logit and count:
            order = _reorder(order, np.log(probabilities), tracks, claims_logit, count)
        minimum = (fit[order[:count]].min() if count else fit.max()) - THRESHOLDS.logit_margin
        tracks = [tracks[index] for index in order if fit[index] >= minimum]
        confidence = float(probabilities.max()) if count == 1 else 1.0
    tracks = tracking.merge_tracks(tracks, count) if count else tracks
    presences = [
        presence(phrase, track) for track in progress.without_bar(tracks, "Verifying tracks")
    ]
    return [ScoredTrack(t, p, min(p, confidence)) for t, p in zip(tracks, presences, strict=True)]
