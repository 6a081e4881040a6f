"""Which of a phrase's candidates are meant, and how likely each is to be right."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from omnistvg_jax.core import progress
from omnistvg_jax.language import words
from omnistvg_jax.models.zero_shot import evidence, weights
from omnistvg_jax.models.zero_shot.evidence import Evidence, Landmark
from omnistvg_jax.models.zero_shot.search import PROMPT, QUERY, Search, clearest
from omnistvg_jax.ops import tracking
from omnistvg_jax.ops.tracking import Track

_SHORTLIST = 4  # The candidates that are cropped in a photograph; a video adds one a second.
_DETECTED = 0.12  # The detector's score that, with no second opinion, is an even chance.
_LOOSER = 1.5  # How much worse than the best, in log odds, another may fit what is said of them.
_SAID = {*evidence.OPPOSITES, "middle", "ordinal", "motion", "relation", "crop_query"}


class Chosen(NamedTuple):
    track: Track
    presence: float  # The chance that it is such an object.
    score: float  # The chance that it is also the one that is meant.


def signs(search: Search, track: Track) -> Evidence:
    """Returns what `presence` weighs."""
    # Both models are much surer that someone far away is a person than a man or a woman.
    names = [search.mention.query] + ["person"] * (search.mention.noun in words.PEOPLE)
    # The detector gives any animal a fair score under any animal's name.
    *own, _ = texts = [PROMPT + name for name in (*names, "animal")]
    detected, crop = search.detected(track, texts), search.likeness(search.crops(track), own)
    best = {"query": detected[:-1].max(keepdims=True), "crop": crop.max(keepdims=True)}
    return best | {"animal": detected[-1:]}


def presence(search: Search, track: Track) -> float:
    if search.footage.scorer and search.mention.noun:
        return float(weights.chances("presence", signs(search, track))[0])
    detected = np.mean([track.logits[row][QUERY] for row in clearest(track)])
    return float(expit(detected - logit(_DETECTED)))


def landmark(search: Search, relation: str, samples: range) -> Landmark | None:
    if not (tracks := search.tracks(samples)):
        return None
    worth = weights.worth("shortlist", evidence.of_tracks(search, tracks, samples, None))
    return Landmark(relation, tracks, softmax(worth))


def shortlist(
    search: Search, tracks: list[Track], samples: range, beside: Landmark | None, spare: int = 0
) -> tuple[list[Track], Evidence]:
    """Returns the likeliest candidates with all their evidence."""
    found = evidence.of_tracks(search, tracks, samples, beside)
    seconds = np.ptp(search.footage.seconds[[samples[0], samples[-1]]])
    order = np.argsort(-weights.worth("shortlist", found))[: _SHORTLIST + int(seconds) + spare]
    listed = [tracks[index] for index in order]
    return listed, {name: v[order] for name, v in found.items()} | evidence.of_crops(search, listed)


def choose(
    search: Search, tracks: list[Track], samples: range, beside: Landmark | None, count: int | None
) -> list[Chosen]:
    """Returns `count` of the tracks or, if that is open, all that are convincing."""
    if count is None:
        tracks = [
            t for t in tracks if sum(t.relative_scores) >= 0.3 * min(len(samples), 10)
        ] or tracks[:1]
    surety = 1.0
    is_choice = search.mention.is_qualified or search.claims is None
    if tracks and search.footage.scorer and is_choice:
        candidates = tracking.merge_tracks(tracks, len(tracks)) if count else tracks
        spare = (count or len(tracks)) - 1
        listed, found = shortlist(search, candidates, samples, beside, spare)
        chances, said = weights.chances("choice", found), weights.worth("choice", found, _SAID)
        order = np.argsort(-chances)
        alike = said >= (said[order[:count]].min() if count else said.max()) - _LOOSER
        tracks = [listed[index] for index in order if alike[index]]
        surety = float(chances.max()) if count == 1 else 1.0
    tracks = tracking.merge_tracks(tracks, count) if count else tracks
    there = [presence(search, track) for track in progress.without_bar(tracks, "Checking")]
    return [Chosen(t, p, min(p, surety)) for t, p in zip(tracks, there, strict=True)]
