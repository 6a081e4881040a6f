"""Training curves as points in a 100 x 100 box, for the report's SVG charts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_SHOWN = ("loss", "val/m_", "val/word_", "val/R1@0.5", "val/mAP", "val/mIoU", "learning_rate")
_MOST_POINTS = 300


def charts(history: Sequence[Mapping[str, float]]) -> list[dict[str, Any]]:
    history = [{name: x for name, x in row.items() if x is not None} for row in history]
    names = {name for row in history for name in row if name.startswith(_SHOWN)}
    ordered = sorted(names, key=lambda name: ([name.startswith(s) for s in _SHOWN[::-1]], name))
    return [_chart(name, history) for name in ordered]


def _chart(name: str, history: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    rows = np.array([(row["step"], row[name]) for row in history if name in row])
    parts = np.array_split(rows, min(len(rows), _MOST_POINTS))
    steps, values = np.array([part.mean(0) for part in parts]).T
    last_step, top = rows[-1, 0], values.max() or 1.0
    points = list(zip(100 * steps / last_step, 100 - 100 * values / top, strict=True))
    return {
        "name": name,
        # With the last point doubled, a single one shows as a dot.
        "points": " ".join(f"{x:.1f},{y:.1f}" for x, y in [*points, points[-1]]),
        "top": top,
        "last": rows[-1, 1],
        "steps": int(last_step),
    }
