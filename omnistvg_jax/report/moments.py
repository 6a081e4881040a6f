"""RGTR's report, with timelines and saliency curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omnistvg_jax import storage
from omnistvg_jax.metrics import moments as metrics
from omnistvg_jax.queries import Answer, Query
from omnistvg_jax.report import document

_WINDOWS = 3
_UNLABELLED = 8


def write(
    path: storage.Path,
    *,
    truths: Mapping[str, Query],
    answers: Mapping[str, Answer],
    scores: Mapping[str, float],
    notes: Sequence[str],
    history: Sequence[Mapping[str, float]],
) -> None:
    ious = {k: metrics.top_iou(truths[k], a) for k, a in answers.items() if len(truths[k].windows)}

    def case(key: str) -> dict[str, Any]:
        query, answer = truths[key], answers[key]
        heights = answer.saliency - answer.saliency.min()
        heights = 100 - 100 * heights / (heights.max() or 1)
        points = (f"{100 * (n + 0.5) / len(heights):.1f},{y:.1f}" for n, y in enumerate(heights))

        def bars(windows: np.ndarray) -> list[list[float]]:
            return [[*window[:2], *100 * window[:2] / query.duration] for window in windows]

        return {
            "query": query,
            "iou": ious.get(key),
            "true": bars(query.windows),
            "predicted": bars(answer.windows[:_WINDOWS]),
            "saliency": " ".join(points),
        }

    shown = document.sections(ious, case) or {"Cases": list(map(case, list(answers)[:_UNLABELLED]))}
    document.write(path, "moments.html", history, notes=notes, scores=scores, sections=shown)
