"""The official QVHighlights scores, as percentages, with R1@0.3 and mIoU."""

from collections.abc import Mapping

import numpy as np
import tabulate

from omnistvg_jax.formats.queries import Grounding, Query
from omnistvg_jax.ops import boxes

# The scores that training logs, by their short names.
HEADLINE = {name: f"MR-full-{name}" for name in ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU", "mAP")}
_THRESHOLDS = np.arange(50, 100, 5) / 100
_RANGES = {"short": (0, 10), "middle": (10, 30), "long": (30, 150)}
_RATINGS = {"Fair": 2, "Good": 3, "VeryGood": 4}
_RATED_SECONDS = 2
_LISTED = 10
_NO_ANSWER = Grounding()


def score(truths: Mapping[str, Query], answers: Mapping[str, Grounding]) -> dict[str, float]:
    """A query with no answer scores 0, and a score with no query to average over is left out."""
    pairs = [(q, answers.get(key, _NO_ANSWER)) for key, q in truths.items() if len(q.windows)]
    if not pairs:
        return {}
    ious = np.array([_top_iou(*pair) for pair in pairs])
    full = np.mean([_precisions(query.windows, answer) for query, answer in pairs], axis=0)
    scores = {f"MR-full-R1@{least}": np.mean(ious >= least) for least in (0.3, 0.5, 0.7)}
    scores |= {"MR-full-mIoU": ious.mean(), "MR-full-mAP": full.mean()}
    scores |= {"MR-full-mAP@0.5": full[0], "MR-full-mAP@0.75": full[5]}
    for name, (low, high) in _RANGES.items():
        precisions = []
        for query, answer in pairs:
            lengths = np.diff(query.windows)[:, 0]
            if (inside := (low < lengths) & (lengths <= high)).any():
                precisions.append(_precisions(query.windows[inside], answer))
        if precisions:
            scores[f"MR-{name}-mAP"] = np.mean(precisions)
    rated = [(query, answer) for query, answer in pairs if query.ratings is not None]
    if any(len(answer.saliency) for _, answer in rated):
        for name, least in _RATINGS.items():
            means = np.mean([_highlights(*pair, least) for pair in rated], axis=0)
            scores[f"HL-min-{name}-mAP"], scores[f"HL-min-{name}-Hit1"] = means
    return {name: round(100 * float(value), 2) for name, value in scores.items()}


def by_query(truths: Mapping[str, Query], answers: Mapping[str, Grounding]) -> dict[str, object]:
    """Returns each labelled query's part in mIoU and mAP."""

    def own(query: Query, answer: Grounding) -> dict[str, float]:
        shares = {"IoU": _top_iou(query, answer), "AP": _precisions(query.windows, answer).mean()}
        return {name: round(100 * float(share), 2) for name, share in shares.items()}

    return {
        key: own(q, answers.get(key, _NO_ANSWER)) for key, q in truths.items() if len(q.windows)
    }


def format_table(scores: Mapping[str, float]) -> str:
    return tabulate.tabulate(scores.items(), tablefmt="plain", floatfmt=".2f")


def _top_iou(query: Query, answer: Grounding) -> float:
    return float(boxes.iou(answer.moments[:1, None, :2], query.windows).max(initial=0))


def _precisions(windows: np.ndarray, answer: Grounding) -> np.ndarray:
    """Returns the average precision at each threshold."""
    listed = answer.moments[:_LISTED]
    ranked = listed[np.argsort(-listed[:, 2], kind="stable"), :2]
    free = np.ones((len(_THRESHOLDS), len(windows)), bool)
    hits = np.zeros((len(_THRESHOLDS), len(ranked)), bool)
    for rank, ious in enumerate(boxes.iou(ranked[:, None], windows)):
        # Of equal overlaps, the official code claims the last.
        best = len(windows) - 1 - (ious * free)[:, ::-1].argmax(1)
        hits[:, rank] = (ious * free).max(1) >= _THRESHOLDS
        free[hits[:, rank], best[hits[:, rank]]] = False
    precision = hits.cumsum(1) / np.arange(1, len(ranked) + 1)
    return (np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1] * hits).sum(1) / len(windows)


def _highlights(query: Query, answer: Grounding, least: int) -> tuple[float, float]:
    """Returns the mean over annotators of the average precision, and whether the top clip hits."""
    assert query.ratings is not None and query.clip_ids is not None
    if not len(answer.saliency):
        return 0, 0
    clips = max(int(query.duration // _RATED_SECONDS), query.clip_ids.max() + 1)
    positive = np.zeros((clips, query.ratings.shape[1]), bool)
    positive[query.clip_ids] = query.ratings >= least
    scores = np.pad(answer.saliency[:clips], (0, max(clips - len(answer.saliency), 0)))
    _, level, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    found = np.stack([np.bincount(level, own) for own in positive.T])
    precision = np.maximum.accumulate((found.cumsum(1) / counts.cumsum())[:, ::-1], 1)[:, ::-1]
    averages = (precision * (found > 0)).sum(1) / (found > 0).sum(1).clip(min=1)
    return averages.mean(), float(positive[answer.saliency.argmax() :][:1].any())
