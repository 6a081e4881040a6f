"""What speaks for each candidate being the one that a phrase means. The weights are elsewhere."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import expit

from omnistvg_jax.core import progress
from omnistvg_jax.models.zero_shot import motion
from omnistvg_jax.models.zero_shot.search import PROMPT, Search
from omnistvg_jax.ops import boxes
from omnistvg_jax.ops.tracking import Track

Evidence = dict[str, np.ndarray]  # A value for each candidate. What is not there counts as 0.
_DOUBT = 0.05  # Keeps any one reading of the sentence from ruling a candidate out.
OPPOSITES = {"right": "left", "bottom": "top", "front": "back", "big": "small"}
OPPOSITES |= {other: end for end, other in OPPOSITES.items()}


@dataclasses.dataclass(frozen=True)
class Landmark:
    """Another phrase's candidates, and where the one that is sought should be from them."""

    relation: str
    tracks: Sequence[Track]
    chances: np.ndarray


def of_tracks(
    search: Search, tracks: Sequence[Track], samples: range, landmark: Landmark | None
) -> Evidence:
    """All that needs no crop."""
    mention, footage = search.mention, search.footage
    logits = np.array([np.mean(track.logits, 0) for track in tracks])
    along = [_along(np.array(track.boxes_cxcywh)) for track in tracks]
    mean = {end: np.array([one[end].mean() for one in along]) for end in along[0]}
    found = dict(zip(("noun", "query", "description", "person"), logits.T, strict=True))
    found |= {
        "size": mean["big"],
        "coverage": np.log([len(track.samples) / len(samples) for track in tracks]),
        **{end: mean[end] for end in mention.places if mention.ordinal == 1},
    }
    if mention.places:
        ranks = [_ranked(tracks, along, end, mention.ordinal) for end in mention.places]
        found["rank" if mention.ordinal == 1 else "ordinal"] = np.log(_DOUBT + np.mean(ranks, 0))
    if mention.motions and len(samples) > 1:
        chances = [[motion.chance(footage, t, m) for t in tracks] for m in mention.motions]
        # It is measured too roughly to speak against them all.
        found["motion"] = (logs := np.log(_DOUBT + np.array(chances)).sum(0)) - logs.max()
    if landmark:
        name = "with" if landmark.relation == "with" else "relation"
        found[name] = np.log(_DOUBT + _related(tracks, landmark))
    return found


def of_crops(search: Search, tracks: Sequence[Track]) -> Evidence:
    return of_embeddings(search, map(search.crops, progress.without_bar(tracks, "Comparing")))


def of_embeddings(search: Search, crops: Iterable[np.ndarray]) -> Evidence:
    """Each text's logit is given less that of the shorter one, so as to show what it adds."""
    mention = search.mention
    named = (PROMPT + (said or "thing") for said in (mention.noun, mention.query))
    texts = *named, mention.description
    noun, query, description = np.transpose([search.likeness(own, texts) for own in crops])
    return {"crop_noun": noun, "crop_query": query - noun, "crop_description": description - query}


def _along(cxcywh: np.ndarray) -> dict[str, np.ndarray]:
    """Returns how far each box is towards each end of `words.PLACES`."""
    x, y, width, height = cxcywh.T
    size = np.log(width * height) / 4 + 0.5
    near = (y + height / 2 - 0.75) + size
    ends = {"right": x - 0.5, "bottom": y - 0.5, "front": near, "big": size}
    ends |= {OPPOSITES[end]: -value for end, value in ends.items()}
    return ends | {"middle": 0.25 - np.hypot(x - 0.5, (y - 0.5) / 2)}


def _live(tracks: Sequence[Track]) -> dict[int, list[tuple[int, int]]]:
    """Returns each sample's tracks, with the row of that sample in each."""
    live = collections.defaultdict(list)
    for index, track in enumerate(tracks):
        for row, sample in enumerate(track.samples):
            live[sample].append((index, row))
    return live


def _real(tracks: Sequence[Track], present: list[tuple[int, int]]) -> np.ndarray:
    """Returns the chance that each of a sample's detections is an object of the kind."""
    strengths = np.array([tracks[index].relative_scores[row] for index, row in present])
    return expit(3 * np.log(strengths / (0.3 * strengths.max())))


def _means(tracks: Sequence[Track], totals: np.ndarray) -> np.ndarray:
    return totals / [len(track.samples) for track in tracks]


def _ranked(
    tracks: Sequence[Track],
    along: list[dict[str, np.ndarray]],
    end: str,
    ordinal: int,
) -> np.ndarray:
    """Returns the chance that just `ordinal - 1` real objects are nearer to that end."""
    totals = np.zeros(len(tracks))
    for present in _live(tracks).values():
        values = np.array([along[index][end][row] for index, row in present])
        ahead = expit((values - values[:, None]) / 0.02) * _real(tracks, present)
        np.fill_diagonal(ahead, 0)
        counts = np.eye(1, ordinal).repeat(len(present), 0)
        for chance in ahead.T[..., None]:
            counts = counts * (1 - chance) + np.pad(counts[:, :-1], ((0, 0), (1, 0))) * chance
        totals[[index for index, _ in present]] += counts[:, -1]
    return _means(tracks, totals)


def _related(tracks: Sequence[Track], landmark: Landmark) -> np.ndarray:
    totals, others = np.zeros(len(tracks)), _live(landmark.tracks)
    for sample, present in _live(tracks).items():
        if beside := others.get(sample):
            own = np.array([tracks[n].boxes_cxcywh[row] for n, row in present])[:, None]
            other = np.array([landmark.tracks[n].boxes_cxcywh[row] for n, row in beside])
            apart = boxes.iou(boxes.to_xyxy(own), boxes.to_xyxy(other)) < 0.7
            fits = _fits(landmark.relation, own, other) * apart
            totals[[n for n, _ in present]] += fits @ landmark.chances[[n for n, _ in beside]]
    return _means(tracks, totals)


def _fits(relation: str, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Maps boxes [N, 1, 4] and [M, 4] to [N, M], from 0 to 1."""
    offset = np.abs(own[..., :2] - other[:, :2])
    gap = np.linalg.norm((offset - (own[..., 2:] + other[:, 2:]) / 2).clip(min=0), axis=-1)
    distance = gap + np.linalg.norm(offset, axis=-1) / 2
    if relation in ("near", "with"):
        return np.exp(-distance / 0.2)
    if relation == "far":
        return distance.clip(max=1)
    ahead = _along(own[:, 0])[relation][:, None] - _along(other)[relation]
    return expit(ahead / 0.03) * np.exp(-distance / 0.6)
