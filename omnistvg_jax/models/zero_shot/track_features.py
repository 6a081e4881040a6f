"""The features of a track from which the linear models tell whether a phrase refers to it."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from omnistvg_jax.models.zero_shot import motion
from omnistvg_jax.models.zero_shot.detection import PROMPT, PROMPT_NAMES, PhraseDetections
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.models.zero_shot.weights import TrackFeatures
from omnistvg_jax.ops import boxes

OPPOSITES = {"right": "left", "bottom": "top", "front": "back", "big": "small"}
OPPOSITES |= {opposite: place for place, opposite in OPPOSITES.items()}


class ReferenceObject(NamedTuple):
    """The object by which a phrase is located, such as the bench in "a dog left of a bench"."""

    relation: str
    tracks: Sequence[Track]
    probabilities: np.ndarray  # For each track, that it is this object.


def box_features(
    phrase: PhraseDetections,
    tracks: Sequence[Track],
    timesteps: range,
    reference: ReferenceObject | None,
) -> TrackFeatures:
    """Returns the features that come from the detector's logits and boxes, and need no crop."""
    mention, floor = phrase.mention, THRESHOLDS.probability_floor
    logits = np.array([track.logits.mean(0) for track in tracks])
    coordinates = [place_coordinates(track.boxes_cxcywh) for track in tracks]
    means = {place: np.array([c[place].mean() for c in coordinates]) for place in coordinates[0]}
    features = dict(zip(PROMPT_NAMES, logits.T, strict=True)) | {
        "size": means["big"],
        "coverage": np.log([len(track) / len(timesteps) for track in tracks]),
        **{place: means[place] for place in mention.places if mention.ordinal == 1},
    }
    if mention.places:
        ranks = [
            _rank_probabilities(tracks, [c[place] for c in coordinates], mention.ordinal)
            for place in mention.places
        ]
        # weights.json has "rank" for "the leftmost", and "ordinal" for "the second from the left".
        features["rank" if mention.ordinal == 1 else "ordinal"] = np.log(floor + np.mean(ranks, 0))
    if mention.motions and len(timesteps) > 1:
        moves = [[motion.probability(phrase.video, t, m) for t in tracks] for m in mention.motions]
        log_probabilities = np.log(floor + np.array(moves)).sum(0)
        # Motion is measured too roughly to count against all the tracks, so the best one gets 0.
        features["motion"] = log_probabilities - log_probabilities.max()
    if reference:
        name = "with" if reference.relation == "with" else "relation"
        features[name] = np.log(floor + _relation_probabilities(tracks, reference))
    return features


def crop_features(phrase: PhraseDetections, crops: Iterable[np.ndarray]) -> TrackFeatures:
    """Returns, from each track's crops, the noun's logit and what each longer text adds to it."""
    mention = phrase.mention
    names = (PROMPT + (name or "thing") for name in (mention.noun, mention.query))
    texts = *names, mention.description
    noun, query, description = np.transpose([phrase.scorer_logits(x, texts) for x in crops])
    return {"crop_noun": noun, "crop_query": query - noun, "crop_description": description - query}


def place_coordinates(cxcywh: np.ndarray) -> dict[str, np.ndarray]:
    """Returns how far each box lies towards each of `words.PLACES`, roughly centred on 0."""
    x, y, width, height = cxcywh.T
    size = np.log(width * height) / 4 + 0.5
    nearness = (y + height / 2 - 0.75) + size  # Near objects are low in the frame, and large.
    places = {"right": x - 0.5, "bottom": y - 0.5, "front": nearness, "big": size}
    places |= {OPPOSITES[place]: -value for place, value in places.items()}
    return places | {"middle": 0.25 - np.hypot(x - 0.5, (y - 0.5) / 2)}


def _rows_by_timestep(tracks: Sequence[Track]) -> dict[int, list[tuple[int, int]]]:
    """Returns the (track, row) of each detection in each sampled frame."""
    rows = collections.defaultdict(list)
    for index, track in enumerate(tracks):
        for row, timestep in enumerate(track.timesteps.tolist()):
            rows[timestep].append((index, row))
    return rows


def _rank_probabilities(
    tracks: Sequence[Track], coordinates: list[np.ndarray], ordinal: int
) -> np.ndarray:
    """Returns each track's mean probability that exactly `ordinal - 1` objects are ahead of it."""
    totals = np.zeros(len(tracks))
    for rows in _rows_by_timestep(tracks).values():
        values = np.array([coordinates[index][row] for index, row in rows])
        scores = np.array([tracks[index].scores[row] for index, row in rows])
        log_scores = np.log(scores / (THRESHOLDS.ranked_score * scores.max()))
        is_object = expit(THRESHOLDS.ranked_sharpness * log_scores)
        is_ahead = expit((values - values[:, None]) / THRESHOLDS.rank_temperature) * is_object
        np.fill_diagonal(is_ahead, 0)
        # The number of objects ahead has a Poisson binomial distribution.
        counts = np.eye(1, ordinal).repeat(len(rows), 0)
        for p in is_ahead.T[..., None]:
            counts = counts * (1 - p) + np.pad(counts[:, :-1], ((0, 0), (1, 0))) * p
        totals[[index for index, _ in rows]] += counts[:, -1]
    return totals / [len(track) for track in tracks]


def _relation_probabilities(tracks: Sequence[Track], reference: ReferenceObject) -> np.ndarray:
    """Returns each track's mean probability of being in the relation to the reference object."""
    totals, reference_rows = np.zeros(len(tracks)), _rows_by_timestep(reference.tracks)
    for timestep, rows in _rows_by_timestep(tracks).items():
        if others := reference_rows.get(timestep):
            a = np.array([tracks[n].boxes_cxcywh[row] for n, row in rows])[:, None]
            b = np.array([reference.tracks[n].boxes_cxcywh[row] for n, row in others])
            differ = boxes.iou(boxes.to_xyxy(a), boxes.to_xyxy(b)) < THRESHOLDS.same_object_iou
            scores = _relation_scores(reference.relation, a, b) * differ
            totals[[n for n, _ in rows]] += scores @ reference.probabilities[[n for n, _ in others]]
    return totals / [len(track) for track in tracks]


def _relation_scores(relation: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Maps cxcywh boxes [N, 1, 4] and [M, 4] to scores [N, M] between 0 and 1."""
    offset = np.abs(a[..., :2] - b[:, :2])
    gap = np.linalg.norm((offset - (a[..., 2:] + b[:, 2:]) / 2).clip(min=0), axis=-1)
    distance = gap + np.linalg.norm(offset, axis=-1) / 2
    if relation in ("near", "with"):
        return np.exp(-distance / THRESHOLDS.near_distance)
    if relation == "far":
        return distance.clip(max=1)
    lead = place_coordinates(a[:, 0])[relation][:, None] - place_coordinates(b)[relation]
    return expit(lead / THRESHOLDS.side_temperature) * np.exp(-distance / THRESHOLDS.side_distance)
