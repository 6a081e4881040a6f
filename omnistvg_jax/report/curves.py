"""Training curves and their ticks, for the report's SVG charts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker

History = Sequence[Mapping[str, float]]  # The rows of metrics.jsonl.
_PREFIXES = (
    *("loss", "val/", "gradient_norm", "clipped", "metrics/", "learning_rate"),
    *("noise/scale", "update_ratio/"),
)
_MAX_POINTS = 300


def charts(history: History) -> list[dict[str, Any]]:
    rows = [{n: x for n, x in row.items() if x is not None and np.isfinite(x)} for row in history]
    names = {name for row in rows for name in row}
    return [_chart(name, rows) for p in _PREFIXES for name in sorted(names) if name.startswith(p)]


def _chart(name: str, history: History) -> dict[str, Any]:
    """Coordinates are percentages of the chart's size, from its top left corner."""
    rows = np.array([(row["step"], row[name]) for row in history if name in row])
    parts = np.array_split(rows, min(len(rows), _MAX_POINTS))
    steps, values = np.array([part.mean(0) for part in parts]).T
    # Averaging would hide a spike, so a second line shows the maxima.
    peaks = np.array([row.get(f"max/{name}", row[name]) for row in history if name in row])
    maxima = np.array([part.max() for part in np.array_split(peaks, len(parts))])
    x_ticks = ticker.MaxNLocator(3, integer=True).tick_values(0, rows[-1, 0] or 1)
    y_ticks = ticker.MaxNLocator(4).tick_values(min(values.min(), 0), max(maxima.max(), 0) or 1)

    def x(step: Any) -> Any:
        return np.interp(step, np.asarray(x_ticks)[[0, -1]], [0, 100]).round(1)

    def y(value: Any) -> Any:
        return np.interp(value, np.asarray(y_ticks)[[0, -1]], [100, 0]).round(1)

    labels = [f"{value:.4g} at step {step:,.0f}" for step, value in zip(steps, values, strict=True)]
    return {
        "name": name,
        "points": list(zip(x(steps).tolist(), y(values).tolist(), labels, strict=True)),
        "maxima": list(zip(x(steps), y(maxima), strict=True)) if (maxima > values).any() else [],
        "x_ticks": [(x(tick), f"{tick:,.0f}") for tick in x_ticks],
        "y_ticks": [(y(tick), f"{tick:.3g}") for tick in y_ticks],
    }
