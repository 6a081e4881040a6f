"""The further features of a track by which an engine with a verifier tells which one is meant.

An engine with no verifier does without them, because `:open` runs have learned its ranking.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, log_softmax

from omnistvg_jax.language import lexicon, words
from omnistvg_jax.language.parser import Mention
from omnistvg_jax.models.zero_shot.detection import PROMPT, PhraseDetections, key_frames
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.track_features import place_coordinates
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.models.zero_shot.weights import TrackFeatures
from omnistvg_jax.ops import boxes

# Those of the features that measure what the sentence says about an object beyond its noun.
DESCRIBING = {
    "standard_side",
    "standard_depth",
    "standard_size",
    "standard_middle",
    "colour",
    "worn",
}
_KINDS = {"front": "depth", "back": "depth", "big": "size", "small": "size", "middle": "middle"}
_SIZE_RANGE = -0.6, 0.5  # That of the fitted boxes. No size counts for more than its ends.
_SMALL = -0.2  # The size of a box that covers 6% of the frame.
_COUNTED_AREA = 0.04  # A smaller object counts for less in the mean place of its kind.
_LEAST_VARIANCE = 0.003
_WORN_FLOOR = 0.02


def detailed_features(
    phrase: PhraseDetections,
    tracks: Sequence[Track],
    crops: Sequence[np.ndarray],
    basic: TrackFeatures,
    every: Sequence[Track],
) -> TrackFeatures:
    """Takes the shortlist with its crops and basic features, and every track of the phrase."""
    mention, size = phrase.mention, basic["size"].clip(*_SIZE_RANGE)
    is_person, is_garment = lexicon.is_person(mention.noun), _is_garment(mention)
    return {
        "size": size,
        "size_squared": size**2,
        "size_if_small": np.minimum(size - _SMALL, 0),
        "crop_anything": np.array([phrase.scorer_logits(x, ["a photo"])[0] for x in crops]),
        "query_of_person": basic["query"] * is_person,
        "query_of_garment": basic["query"] * is_garment,
        "person_of_garment": basic["person"] * is_garment,
        "crop_clothes": basic["crop_description"] * bool(mention.clothes),
        **_standard_places(mention, tracks, every),
        **_colour(phrase, crops),
        **_worn(phrase, tracks),
    }


def _is_garment(mention: Mention) -> bool:
    """People often call someone by their clothes, as in "red jacket"."""
    return mention.noun in words.CLOTHES | words.COLOURS


def _coordinates(tracks: Sequence[Track], place: str) -> np.ndarray:
    return np.array([place_coordinates(track.boxes_cxcywh)[place].mean() for track in tracks])


def _standard_places(
    mention: Mention, tracks: Sequence[Track], every: Sequence[Track]
) -> TrackFeatures:
    """Returns places in standard deviations from the mean of the likely objects of this kind."""
    may_be_person = lexicon.is_person(mention.noun) or _is_garment(mention) or not mention.noun
    penalty = [0, 0, 0, THRESHOLDS.person_penalty if may_be_person else np.inf]
    scores = np.array([expit((track.logits - penalty).max(1)).sum() for track in every])
    areas = np.array([track.boxes_cxcywh[:, 2:].prod(1).mean() for track in every])
    weights = scores**2 * (areas / _COUNTED_AREA).clip(max=1)
    features: TrackFeatures = {}
    for place in mention.places if mention.ordinal == 1 else ():
        axis = "right" if place == "middle" else place
        mean = np.average(values := _coordinates(every, axis), weights=weights)
        variance = np.average((values - mean) ** 2, weights=weights) + _LEAST_VARIANCE
        standard = (_coordinates(tracks, axis) - mean) / np.sqrt(variance)
        name = f"standard_{_KINDS.get(place, 'side')}"
        value = -np.abs(standard) if place == "middle" else np.tanh(standard)
        features[name] = features.get(name, 0) + value
    return features


def _colour(phrase: PhraseDetections, crops: Sequence[np.ndarray]) -> TrackFeatures:
    """Returns the log probability of the object's own first colour, among all the colours."""
    mention = phrase.mention
    # The description of a subject goes on into the next object, whose colour is not its own.
    own = " ".join([mention.query, *mention.clothes]) if mention.relation else mention.description
    said = own.lower().replace("grey", "gray").split()
    if not (named := [word for word in said if word in words.COLOURS]):
        return {}
    noun = "shirt" if lexicon.is_person(mention.noun) or _is_garment(mention) else "object"
    texts = [f"{colour} {noun}" for colour in words.DISTINCT_COLOURS]
    logits = np.array([phrase.scorer_logits(x, texts) for x in crops])
    return {"colour": log_softmax(logits, 1)[:, words.DISTINCT_COLOURS.index(named[0])]}


def _worn(phrase: PhraseDetections, tracks: Sequence[Track]) -> TrackFeatures:
    """Returns how well the clothes are detected inside each track, against the whole frame."""
    mention = phrase.mention
    if not (text := " and ".join(mention.clothes) or mention.query * _is_garment(mention)):
        return {}
    embedding = phrase.detector.embed_texts([PROMPT + text])

    def relative_score(timestep: int, cxcywh: np.ndarray) -> float:
        patches = phrase.patches(timestep)
        scores = expit(patches.logits(embedding)[:, 0])
        inside = boxes.share_inside(boxes.to_xyxy(patches.boxes_cxcywh), boxes.to_xyxy(cxcywh))
        return float((inside**3 * scores).max() / scores.max())

    keys = map(key_frames, tracks)
    means = [np.mean(list(map(relative_score, k.timesteps, k.boxes_cxcywh))) for k in keys]
    return {"worn": np.log(_WORN_FLOOR + np.array(means))}
