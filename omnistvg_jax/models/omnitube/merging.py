"""Makes one occurrence of the parts of an event that consecutive windows have seen."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.formats.grounding import Occurrence, Tube
from omnistvg_jax.models.calibration import mean_iou
from omnistvg_jax.ops import linking

_SAME = 0.1  # The mean IoU above which two windows' tubes can be one object's.


def merge_occurrences(parts: Sequence[Occurrence], most_tubes: int) -> Occurrence:
    """Takes them in the order of time. `most_tubes` is 0 for any number."""
    tracks = [[tube] for tube in parts[0].tubes]  # Each object's tubes, window by window.
    going = list(tracks)
    for part in parts[1:]:
        pairs = _pairs([track[-1] for track in going], part.tubes, alone=most_tubes == 1)
        going = [going[pairs[n]] if n in pairs else [] for n in range(len(part.tubes))]
        tracks += [track for track in going if not track]
        for track, tube in zip(going, part.tubes, strict=True):
            track.append(tube)
    tubes = list(map(_joined, tracks))
    if most_tubes:
        tubes = sorted(tubes, key=lambda tube: -(tube.score or 0))[:most_tubes]
    span = min(part.start for part in parts), max(part.end for part in parts)
    tubes.sort(key=lambda tube: tube.position_id)
    return Occurrence(*span, max(part.score for part in parts), tuple(tubes))


def _pairs(earlier: Sequence[Tube], later: Sequence[Tube], *, alone: bool) -> dict[int, int]:
    """Maps later tubes to earlier ones. Sure tubes come first, so no spare one displaces them."""
    worth = np.zeros((len(later), len(earlier)))
    for row, column in np.ndindex(worth.shape):
        own, other = later[row], earlier[column]
        if alone or (overlap := mean_iou(own, other)) > _SAME:
            sure = min(own.score or 0, other.score or 0) + 1e-6
            worth[row, column] = sure * (1 if alone else overlap)
    pairs = zip(*linear_sum_assignment(worth, maximize=True), strict=True)
    return {int(row): int(column) for row, column in pairs if worth[row, column]}


def _joined(track: Sequence[Tube]) -> Tube:
    """Where two windows give a box, the one that sees more around that frame counts for more."""
    if len(track) == 1:
        return track[0]
    start, end = min(tube.start for tube in track), max(tube.end for tube in track)
    total, weights = np.zeros((end - start, 4)), np.zeros(end - start)
    for tube in track:
        rising = np.arange(1, len(tube.boxes_xyxy) + 1)
        weight, frames = (
            np.minimum(rising, rising[::-1]),
            slice(tube.start - start, tube.end - start),
        )
        total[frames] += weight[:, None] * tube.boxes_xyxy
        weights[frames] += weight
    seen = np.flatnonzero(weights)
    xyxy = linking.interpolate(seen, total[seen] / weights[seen, None], 0, end - start).round(2)
    lengths = [len(tube.boxes_xyxy) for tube in track]
    score = round(float(np.average([tube.score or 0 for tube in track], weights=lengths)), 4)
    surest = max(track, key=lambda tube: tube.score or 0)
    return dataclasses.replace(surest, start=start, boxes_xyxy=xyxy, score=score)
