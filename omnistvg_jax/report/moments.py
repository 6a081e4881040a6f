"""The report of moments, with timelines and saliency curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.metrics import moments as metrics
from omnistvg_jax.report import document
from omnistvg_jax.tasks.base import Evaluation

_WINDOWS = 3
_UNLABELLED = 8


def write(
    path: storage.Path, evaluation: Evaluation, notes: Sequence[str], history: document.History
) -> None:
    truths, answers, scores = evaluation.annotations, evaluation.predictions, evaluation.scores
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
            "predicted": bars(answer.moments[:_WINDOWS]),
            "saliency": " ".join(points),
        }

    shown = document.sections(ious, case) or {"Cases": list(map(case, list(answers)[:_UNLABELLED]))}
    document.write(path, "moments.html", history, notes=notes, scores=scores, sections=shown)
