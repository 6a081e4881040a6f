"""Merges the parts of one event, from consecutive windows of a long video, into one occurrence."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.formats.grounding import FrameOccurrence, Tube
from omnistvg_jax.models.calibration import mean_iou
from omnistvg_jax.ops import linking

_MIN_IOU = 0.1  # The mean IoU above which two windows' tubes can be one object's.


def merge_occurrences(parts: Sequence[FrameOccurrence], max_tubes: int) -> FrameOccurrence:
    """Takes the parts in the order of time. `max_tubes` is 0 for any number."""
    tracks = [[tube] for tube in parts[0].tubes]  # Each object's tubes, window by window.
    active = list(tracks)
    for part in parts[1:]:
        pairs = _match([track[-1] for track in active], part.tubes, single=max_tubes == 1)
        active = [active[pairs[n]] if n in pairs else [] for n in range(len(part.tubes))]
        tracks += [track for track in active if not track]
        for track, tube in zip(active, part.tubes, strict=True):
            track.append(tube)
    tubes = list(map(_merge_tubes, tracks))
    if max_tubes:
        tubes = sorted(tubes, key=lambda tube: -(tube.score or 0))[:max_tubes]
    span = min(part.start for part in parts), max(part.end for part in parts)
    tubes.sort(key=lambda tube: tube.position_id)
    return FrameOccurrence(*span, max(part.score for part in parts), tuple(tubes))


def _match(earlier: Sequence[Tube], later: Sequence[Tube], *, single: bool) -> dict[int, int]:
    """Maps later tubes to earlier ones, by IoU times score. A `single` tube always continues."""
    affinity = np.zeros((len(later), len(earlier)))
    for row, column in np.ndindex(affinity.shape):
        tube, other = later[row], earlier[column]
        if single or (overlap := mean_iou(tube, other)) > _MIN_IOU:
            score = min(tube.score or 0, other.score or 0) + 1e-6
            affinity[row, column] = score * (1 if single else overlap)
    pairs = zip(*linear_sum_assignment(affinity, maximize=True), strict=True)
    return {int(row): int(column) for row, column in pairs if affinity[row, column]}


def _merge_tubes(track: Sequence[Tube]) -> Tube:
    """Averages overlapping boxes, each weighted by its distance from the ends of its tube."""
    if len(track) == 1:
        return track[0]
    start, end = min(tube.start for tube in track), max(tube.end for tube in track)
    total, weights = np.zeros((end - start, 4)), np.zeros(end - start)
    for tube in track:
        rising = np.arange(1, len(tube.boxes_xyxy) + 1)
        weight = np.minimum(rising, rising[::-1])
        frames = slice(tube.start - start, tube.end - start)
        total[frames] += weight[:, None] * tube.boxes_xyxy
        weights[frames] += weight
    covered = np.flatnonzero(weights)
    xyxy = linking.interpolate(
        covered, total[covered] / weights[covered, None], 0, end - start
    ).round(2)
    lengths = [len(tube.boxes_xyxy) for tube in track]
    score = round(float(np.average([tube.score or 0 for tube in track], weights=lengths)), 4)
    best = max(track, key=lambda tube: tube.score or 0)
    return dataclasses.replace(best, start=start, boxes_xyxy=xyxy, score=score)
