"""Which tubes are offered: those that the engine chose, and the best of those that it did not."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from omnistvg_jax.language.parser import Mention
from omnistvg_jax.models.zero_shot import evidence, weights
from omnistvg_jax.models.zero_shot.engine import Finding, Inquiry
from omnistvg_jax.models.zero_shot.search import Search
from omnistvg_jax.ops import boxes, tracking
from omnistvg_jax.ops.tracking import Track

_SAME = 0.7  # The IoU from which two boxes are one object's.
_SPARINGLY = 3  # Tubes of the sought phrases for each of anything else.


def gather(inquiry: Inquiry, best: Finding | None, most: int) -> list[Track]:
    """Returns the chosen tubes in their order, then others while a sample has room for them."""
    first, footage = inquiry.searches[0], inquiry.footage
    # The detector may not know the user's nouns, but it knows an object when it sees one.
    anything = Search(footage, first.detector, Mention(first.mention.phrase, "", "", "object"))
    found = [_tracks(search) for search in (*inquiry.searches, anything)]
    if inquiry.subject_only and found[0]:
        clues = evidence.of_tracks(
            first, found[0], footage.whole, inquiry.landmark(0, footage.whole)
        )
        found[0] = [found[0][n] for n in np.argsort(-weights.worth("shortlist", clues))]
    chosen = [
        _continued(one.track, found[index], best.samples)
        for best in filter(None, [best])
        for index, own in best.chosen.items()
        for one in own
    ]
    sought = 1 if inquiry.subject_only else len(inquiry.searches)
    turns = [
        ((rank + 1) * (1 if index < sought else _SPARINGLY), track)
        for index, own in enumerate(found)
        for rank, track in enumerate(own)
    ]
    return _filled(chosen, (track for _, track in sorted(turns, key=lambda turn: turn[0])), most)


def _tracks(search: Search) -> list[Track]:
    found = (track for shot in search.footage.shots for track in search.tracks(shot))
    return sorted(found, key=lambda track: -sum(track.relative_scores))


def _continued(track: Track, longer: Sequence[Track], span: range) -> Track:
    """Follows an object beyond the engine's span, in case that is corrected."""
    own = set(track.detection_ids())
    twin = max(
        longer, key=lambda other: len(own.intersection(other.detection_ids())), default=track
    )
    if own.isdisjoint(twin.detection_ids()):
        return track
    sides = range(span.start), range(span.stop, twin.samples[-1] + 1)
    [whole] = tracking.merge_tracks(
        [track, *filter(None, (tracking.slice_track(twin, s) for s in sides))], 1
    )
    return whole


def _filled(chosen: list[Track], others: Iterable[Track], most: int) -> list[Track]:
    kept: list[Track] = []
    taken = collections.defaultdict(list)

    def keep(track: Track) -> None:
        kept.append(track)
        for sample, box in zip(track.samples, track.boxes_cxcywh, strict=True):
            taken[sample].append(boxes.to_xyxy(box))

    def is_new(track: Track) -> bool:
        rows = zip(track.samples, boxes.to_xyxy(np.array(track.boxes_cxcywh)), strict=True)
        known = [(boxes.iou(np.reshape(taken[n], (-1, 4)), box) > _SAME).any() for n, box in rows]
        return bool(np.mean(known) <= 0.5)

    for track in chosen:
        keep(track)
    for track in others:
        if all(len(taken[sample]) < most for sample in track.samples) and is_new(track):
            keep(track)
    return kept
