"""From the model's outputs to ranked windows in seconds. No label is used here."""

import numpy as np
from flax import struct

from omnistvg_jax.ops import boxes
from omnistvg_jax.structs import Array

_KEPT = 10


class Found(struct.PyTreeNode):
    """The last decoder layer's outputs for one video."""

    spans: Array  # [Q, 2] start and end, as fractions
    scores: Array  # [Q]
    saliency: Array  # [T]


def rank(seconds: np.ndarray, scores: np.ndarray, duration: float, nms: float) -> np.ndarray:
    """Returns [N, 3]: the start, end and score of the best windows that do not repeat another."""
    windows = np.column_stack([seconds.clip(0, duration), scores]).astype(np.float64).round(4)
    windows = windows[np.argsort(-scores, kind="stable")]
    return windows[boxes.suppress(windows[:, :2], nms, _KEPT)]
