"""Where one record's score went. The shares of a record add up to 1."""

from typing import NamedTuple

import numpy as np

from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.ops import boxes

CREDITED_CAUSES = "scored", "scored, with wrong words"
TUBE_CAUSES = *CREDITED_CAUSES, "the span", "missed objects", "spare tubes", "loose boxes"
MOMENT_CAUSES = CREDITED_CAUSES[0], "another time", "too short", "too long"


class MatchedPair(NamedTuple):
    gt_index: int
    pred_index: int
    viou: float  # Its IoU, summed over the frames, over the length of the two spans together.
    has_wrong_word: bool


def tube_breakdown(
    truth: Annotation, guess: Grounding
) -> tuple[dict[str, float], list[MatchedPair]]:
    """Divides up the strict protocol's 1. A wrong word costs nothing there, so it is `KEPT`."""
    shares = dict.fromkeys(TUBE_CAUSES, 0.0)
    start, end = max(truth.start, guess.start), min(truth.end, guess.end)
    if end <= start:
        return shares | {"the span": 1.0}, []
    union = max(truth.end, guess.end) - min(truth.start, guess.start)
    objects, tubes, both = np.zeros((3, end - start))
    for counts, side in ((objects, truth), (tubes, guess)):
        for tube in side.tubes:
            frames = tube.start + np.flatnonzero(tube.present)
            counts[frames[(start <= frames) & (frames < end)] - start] += 1
    overlaps = []
    for row, column, total in metrics.pair_up(truth, guess, start, end):
        frames, iou = _overlap(truth, guess, row, column)
        wrong = metrics.names_several(truth) and (
            truth.tubes[row].position_id != guess.tubes[column].position_id
        )
        both[frames := frames - start] += 1
        overlaps.append((MatchedPair(row, column, total / union, wrong), frames, iou))
    weights = 1 / (objects + tubes - both).clip(min=1) / union
    for pair, frames, iou in overlaps:
        shares[CREDITED_CAUSES[pair.has_wrong_word]] += float(weights[frames] @ iou)
        shares["loose boxes"] += float(weights[frames] @ (1 - iou))
    shares["missed objects"] = float(weights @ (objects - both))
    shares["spare tubes"] = float(weights @ (tubes - both))
    shares["the span"] = 1 - np.count_nonzero(objects + tubes) / union
    return shares, [pair for pair, *_ in overlaps]


def _overlap(
    truth: Annotation, guess: Grounding, row: int, column: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames in which both have a box, and their IoUs."""
    true, found = truth.tubes[row], guess.tubes[column]
    sides = truth, guess, true, found
    first, stop = max(side.start for side in sides), min(side.end for side in sides)
    a, b = (tube.boxes_xyxy[first - tube.start : stop - tube.start] for tube in (true, found))
    both = a.any(1) & b.any(1)
    return first + np.flatnonzero(both), boxes.iou(
        a[both], b[both] * metrics.box_scale(truth, guess)
    )


def moment_breakdown(query: Query, answer: Grounding) -> dict[str, float]:
    """Divides up the first moment's IoU with the window that it fits best."""
    ious = boxes.iou(answer.moments[:1, None, :2], query.windows).ravel()
    if not ious.any():
        return dict(zip(MOMENT_CAUSES, (0.0, 1.0, 0.0, 0.0), strict=True))
    ends, iou = np.array([query.windows[ious.argmax()], answer.moments[0, :2]]), ious.max()
    beyond = np.diff(ends)[:, 0] / np.ptp(ends) - iou
    return dict(zip(MOMENT_CAUSES, map(float, (iou, 0, *beyond)), strict=True))
