"""DAVIS's region similarity J and contour accuracy F (Perazzi et al. 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tabulate
from scipy import spatial

_TOLERANCE = 0.008  # How far apart two contours may be, as a fraction of the frame's diagonal.


def region_similarity(truth: np.ndarray, mask: np.ndarray) -> float:
    union = np.count_nonzero(truth | mask)
    return np.count_nonzero(truth & mask) / union if union else 1.0


def contour_accuracy(truth: np.ndarray, mask: np.ndarray) -> float:
    contours = _contour(truth), _contour(mask)
    if not all(map(len, contours)):
        return float(not any(map(len, contours)))
    radius = np.ceil(_TOLERANCE * np.hypot(*truth.shape))
    recall, precision = (
        np.mean(spatial.KDTree(other).query(one, distance_upper_bound=radius + 1)[0] <= radius)
        for one, other in (contours, contours[::-1])
    )
    return float(2 * precision * recall / max(precision + recall, 1e-12))


def _contour(mask: np.ndarray) -> np.ndarray:
    """Returns the pixels [N, 2] that differ from their neighbour to the right, below or both."""
    padded = np.pad(mask, ((0, 1), (0, 1)), "edge")
    return np.argwhere(
        (mask ^ padded[:-1, 1:]) | (mask ^ padded[1:, :-1]) | (mask ^ padded[1:, 1:])
    )


def summarise(objects: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Takes each object's J and F in each frame, [frames, 2], and returns percentages."""

    def named(j: float, f: float) -> dict[str, float]:
        return {"J&F": (j + f) / 2, "J": j, "F": f}

    means = {name: 100 * frames.mean(0) for name, frames in objects.items()}
    each = {name: named(*mean.tolist()) for name, mean in means.items()}
    return named(*np.mean(list(means.values()), 0).tolist()) | {"objects": each}


def format_table(scores: Mapping[str, Any]) -> str:
    columns = "J&F", "J", "F"
    rows = [*scores["objects"].items(), ("all", scores)]
    cells = [[name, *(row[column] for column in columns)] for name, row in rows]
    return tabulate.tabulate(cells, ["", *columns], "plain", floatfmt=".2f")
