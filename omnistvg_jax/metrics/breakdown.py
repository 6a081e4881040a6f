"""Error analysis: splits a perfect score of 1 into the part achieved and each cause of loss."""

import numpy as np

from omnistvg_jax.formats.annotations import is_absent
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.metrics.tubes import MatchedPair, finds_nothing, match_tubes
from omnistvg_jax.ops import boxes

CREDITED_CAUSES = "scored", "scored, with wrong words"  # A wrong word does not lower the vIoU.
TUBE_CAUSES = *CREDITED_CAUSES, "span errors", "missed objects", "unmatched tubes", "loose boxes"
MOMENT_CAUSES = "scored", "wrong moment", "too short", "too long"


def tube_breakdown(gt: Annotation, pred: Grounding) -> tuple[dict[str, float], list[MatchedPair]]:
    """Breaks down the strict vIoU of one video, and also returns its matched pairs."""
    if is_absent(gt):
        cause = "scored" if finds_nothing(pred) else "false alarms"
        return dict.fromkeys(TUBE_CAUSES, 0.0) | {cause: 1.0}, []
    if min(gt.end, pred.end) <= max(gt.start, pred.start):
        return dict.fromkeys(TUBE_CAUSES, 0.0) | {"span errors": 1.0}, []
    fractions, pairs = match_tubes(gt, pred)
    fractions.insert(TUBE_CAUSES.index("span errors"), max(1 - sum(fractions), 0.0))
    return dict(zip(TUBE_CAUSES, fractions, strict=True)), pairs


def moment_breakdown(query: Query, pred: Grounding) -> dict[str, float]:
    """Breaks down the IoU of the top predicted moment with its best-matching true window."""
    ious = boxes.iou(pred.moments[:1, None, :2], query.windows).ravel()
    if not ious.any():
        return dict(zip(MOMENT_CAUSES, (0.0, 1.0, 0.0, 0.0), strict=True))
    windows, iou = np.array([query.windows[ious.argmax()], pred.moments[0, :2]]), ious.max()
    too_short, too_long = np.diff(windows)[:, 0] / np.ptp(windows) - iou
    return dict(zip(MOMENT_CAUSES, map(float, (iou, 0, too_short, too_long)), strict=True))
