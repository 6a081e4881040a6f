"""The report's rows for moment retrieval, with their ranked windows and saliency."""

import numpy as np

from omnistvg_jax.formats.queries import Query
from omnistvg_jax.metrics import breakdown
from omnistvg_jax.metrics.moments import MAX_PREDICTIONS, RATED_CLIP_SECONDS
from omnistvg_jax.ops import boxes
from omnistvg_jax.report.document import (
    ReportContent,
    ReportContext,
    ReportRow,
    Saliency,
    TimelineRow,
)
from omnistvg_jax.tasks.base import Evaluation

_COLUMNS = "IoU", "AP", "confidence"
_MAX_RATING = 4  # QVHighlights' "very good".
_MAX_POINTS = 150


def build_content(
    evaluation: Evaluation, context: ReportContext, clip_seconds: float
) -> ReportContent:
    scores = dict(evaluation.scores)
    by_query = scores.pop("queries", {})

    def row(key: str, query: Query) -> ReportRow:
        if not (prediction := evaluation.predictions.get(key)):
            return context.skipped_row(key, query.sentence, len(_COLUMNS))
        metrics, ranked = by_query.get(key, {}), prediction.moments[:MAX_PREDICTIONS].tolist()
        true = query.windows.round(2).tolist()
        timeline = (
            [TimelineRow("true", ", ".join(map(_format_span, true)), true, [])] if true else []
        )
        for rank, (*window, score) in enumerate(ranked, 1):
            note = f"{_format_span(window)}, confidence {score:.2f}"
            if true:
                note += f", IoU {100 * boxes.iou(np.array(window), query.windows).max():.1f}"
            timeline.append(TimelineRow(f"rank {rank}", note, [], [window]))
        notes = [f"Video: {query.vid}", *context.notes(key, query.sentence)]
        if (count := len(prediction.moments)) > len(ranked):
            notes.append(f"Only the first {len(ranked)} of {count} moments are scored and shown.")
        return ReportRow(
            key,
            words=[(context.swapped_sentences.get(key, query.sentence), None)],
            values=[metrics.get("IoU"), metrics.get("AP"), 100 * ranked[0][2] if ranked else None],
            breakdown=breakdown.moment_breakdown(query, prediction) if true else {},
            duration=query.duration,
            timeline=timeline,
            notes=notes,
            saliency=_saliency(query, prediction.saliency, clip_seconds),
        )

    rows = [row(key, query) for key, query in evaluation.annotations.items()]
    return ReportContent("moments", scores, _COLUMNS, rows)


def _format_span(window: list[float]) -> str:
    return "{:.1f} to {:.1f} s".format(*window)


def _saliency(query: Query, predicted: np.ndarray, clip_seconds: float) -> Saliency:
    ratings = np.zeros((0, 3))
    if query.ratings is not None and query.clip_ids is not None:
        spans = (query.clip_ids[:, None] + np.arange(2)) * RATED_CLIP_SECONDS
        ratings = np.column_stack([spans, query.ratings.mean(1).round(2)])
    limits = (float(predicted.min()), float(predicted.max())) if len(predicted) else (0, 0)
    curve, max_rating = _saliency_curve(predicted, clip_seconds), ratings[:, 2].max(initial=0)
    return Saliency(curve, limits, ratings.tolist(), max(float(max_rating), _MAX_RATING))


def _saliency_curve(saliency: np.ndarray, clip_seconds: float) -> list[tuple[float, int]]:
    """Max-pools the saliency to a few points. The curve ends where the features do."""
    if not len(saliency):
        return []
    heights = 100 * (saliency - saliency.min()) / (np.ptp(saliency) or 1)
    starts = np.arange(0, len(heights), -(-len(heights) // _MAX_POINTS))
    seconds = (starts + np.diff(starts, append=len(heights)) / 2) * clip_seconds
    peaks = np.maximum.reduceat(heights, starts).round().astype(int)
    return list(zip(seconds.round(2).tolist(), peaks.tolist(), strict=True))
