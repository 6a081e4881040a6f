"""The report's cases for moments, with their ranked windows and saliency."""

import numpy as np

from omnistvg_jax.formats.queries import Query
from omnistvg_jax.metrics import breakdown
from omnistvg_jax.ops import boxes
from omnistvg_jax.report.document import ReportContent, ReportContext, ReportRow, TimelineRow
from omnistvg_jax.tasks.base import Evaluation

_COLUMNS = "IoU", "AP", "confidence"
_WINDOWS = 5
_MOST_POINTS = 150


def build_content(
    evaluation: Evaluation, context: ReportContext, clip_seconds: float
) -> ReportContent:
    scores = dict(evaluation.scores)
    by_query = scores.pop("queries", {})

    def case(key: str, query: Query) -> ReportRow:
        if not (answer := evaluation.predictions.get(key)):
            return context.unusable(key, query.sentence, len(_COLUMNS))
        own, ranked = by_query.get(key, {}), answer.moments[:_WINDOWS].tolist()
        true = query.windows.round(2).tolist()
        lanes = [TimelineRow("true", ", ".join(map(_span, true)), true, [])] if true else []
        for rank, (*window, score) in enumerate(ranked, 1):
            note = f"{_span(window)}, confidence {score:.2f}"
            if true:
                note += f", IoU {100 * boxes.iou(np.array(window), query.windows).max():.1f}"
            lanes.append(TimelineRow(f"rank {rank}", note, [], [window]))
        return ReportRow(
            key,
            words=[(context.given.get(key, query.sentence), None)],
            values=[own.get("IoU"), own.get("AP"), 100 * ranked[0][2] if ranked else None],
            shares=breakdown.moment_breakdown(query, answer) if true else {},
            duration=query.duration,
            lanes=lanes,
            notes=[f"Video: {query.vid}", *context.notes(key, query.sentence)],
            saliency=_curve(answer.saliency, clip_seconds),
        )

    cases = [case(*item) for item in evaluation.annotations.items()]
    return ReportContent("moments", scores, _COLUMNS, cases)


def _span(window: list[float]) -> str:
    return "{:.1f} to {:.1f} s".format(*window)


def _curve(saliency: np.ndarray, clip_seconds: float) -> list[tuple[float, int]]:
    """The features may cover less than the video, and the curve then ends early."""
    if not len(saliency):
        return []
    heights = 100 * (saliency - saliency.min()) / (np.ptp(saliency) or 1)
    firsts = np.arange(0, len(heights), -(-len(heights) // _MOST_POINTS))
    seconds = (firsts + np.diff(firsts, append=len(heights)) / 2) * clip_seconds
    peaks = np.maximum.reduceat(heights, firsts).round().astype(int)
    return list(zip(seconds.round(2).tolist(), peaks.tolist(), strict=True))
