"""The official QVHighlights metrics, plus R1@0.3 and mIoU, as percentages.

"MR" is moment retrieval and "HL" is highlight detection, as in the official evaluator.
"""

from collections.abc import Mapping

import numpy as np
import tabulate

from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.ops import boxes

# The scores that training logs, by their short names.
HEADLINE = {name: f"MR-full-{name}" for name in ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU", "mAP")}
_IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
_LENGTH_RANGES = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}  # In seconds.
_MIN_RATINGS = {"Fair": 2, "Good": 3, "VeryGood": 4}
RATED_CLIP_SECONDS = 2
MAX_PREDICTIONS = 10


def score(queries: Mapping[str, Query], predictions: Mapping[str, Grounding]) -> dict[str, float]:
    """Scores a split. A query with no prediction scores 0; a metric with no query is left out."""
    if not (pairs := _labelled_pairs(queries, predictions).values()):
        return {}
    ious = np.array([_top_iou(*pair) for pair in pairs])
    full = np.mean([_average_precisions(query.windows, pred) for query, pred in pairs], axis=0)
    scores = {f"MR-full-R1@{min_iou}": np.mean(ious >= min_iou) for min_iou in (0.3, 0.5, 0.7)}
    scores |= {"MR-full-mIoU": ious.mean(), "MR-full-mAP": full.mean()}
    scores |= {"MR-full-mAP@0.5": full[0], "MR-full-mAP@0.75": full[5]}
    for name, (low, high) in _LENGTH_RANGES.items():
        precisions = []
        for query, pred in pairs:
            lengths = np.diff(query.windows)[:, 0]
            if (inside := (low < lengths) & (lengths <= high)).any():
                precisions.append(_average_precisions(query.windows[inside], pred))
        if precisions:
            scores[f"MR-{name}-mAP"] = np.mean(precisions)
    rated = [(query, pred) for query, pred in pairs if query.ratings is not None]
    if any(len(pred.saliency) for _, pred in rated):
        for name, min_rating in _MIN_RATINGS.items():
            means = np.mean([_highlight_scores(*pair, min_rating) for pair in rated], axis=0)
            scores[f"HL-min-{name}-mAP"], scores[f"HL-min-{name}-Hit1"] = means
    return {name: _percent(value) for name, value in scores.items()}


def by_query(queries: Mapping[str, Query], predictions: Mapping[str, Grounding]) -> dict[str, dict]:
    """Returns the IoU and the average precision of each labelled query."""
    scores = {}
    for key, (query, pred) in _labelled_pairs(queries, predictions).items():
        precision = _average_precisions(query.windows, pred).mean()
        scores[key] = {"IoU": _percent(_top_iou(query, pred)), "AP": _percent(precision)}
    return scores


def format_table(scores: Mapping[str, float]) -> str:
    return tabulate.tabulate(scores.items(), tablefmt="plain", floatfmt=".2f")


def _labelled_pairs(
    queries: Mapping[str, Query], predictions: Mapping[str, Grounding]
) -> dict[str, tuple[Query, Grounding]]:
    empty = Grounding()
    return {key: (q, predictions.get(key, empty)) for key, q in queries.items() if len(q.windows)}


def _percent(fraction: float | np.floating) -> float:
    return round(100 * float(fraction), 2)


def _top_iou(query: Query, pred: Grounding) -> float:
    return float(boxes.iou(pred.moments[:1, None, :2], query.windows).max(initial=0))


def _average_precisions(windows: np.ndarray, pred: Grounding) -> np.ndarray:
    """Returns the interpolated average precision at each IoU threshold."""
    moments = pred.moments[:MAX_PREDICTIONS]
    ranked = moments[np.argsort(-moments[:, 2], kind="stable"), :2]
    unmatched = np.ones((len(_IOU_THRESHOLDS), len(windows)), bool)
    hits = np.zeros((len(_IOU_THRESHOLDS), len(ranked)), bool)
    for rank, ious in enumerate(boxes.iou(ranked[:, None], windows)):
        # Among windows of equal IoU, the official code matches the last.
        best = len(windows) - 1 - (ious * unmatched)[:, ::-1].argmax(1)
        hits[:, rank] = (ious * unmatched).max(1) >= _IOU_THRESHOLDS
        unmatched[hits[:, rank], best[hits[:, rank]]] = False
    precision = hits.cumsum(1) / np.arange(1, len(ranked) + 1)
    return (np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1] * hits).sum(1) / len(windows)


def _highlight_scores(query: Query, pred: Grounding, min_rating: int) -> tuple[float, float]:
    """Returns the average precision, averaged over annotators, and Hit@1."""
    assert query.ratings is not None and query.clip_ids is not None
    if not len(pred.saliency):
        return 0, 0
    clips = max(int(query.duration // RATED_CLIP_SECONDS), query.clip_ids.max() + 1)
    positive = np.zeros((clips, query.ratings.shape[1]), bool)
    positive[query.clip_ids] = query.ratings >= min_rating
    scores = np.pad(pred.saliency[:clips], (0, max(clips - len(pred.saliency), 0)))
    _, rank, ties = np.unique(-scores, return_inverse=True, return_counts=True)
    hits = np.stack([np.bincount(rank, annotator) for annotator in positive.T])
    precision = np.maximum.accumulate((hits.cumsum(1) / ties.cumsum())[:, ::-1], 1)[:, ::-1]
    averages = (precision * (hits > 0)).sum(1) / (hits > 0).sum(1).clip(min=1)
    return averages.mean(), float(positive[pred.saliency.argmax() :][:1].any())
