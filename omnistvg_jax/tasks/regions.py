"""What both tasks need around the region-guided decoder: its config rules and its anchors."""

import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax.models import regions
from omnistvg_jax.ops import boxes
from omnistvg_jax.structs import Params
from omnistvg_jax.tasks.base import Assets
from omnistvg_jax.validation import between, one_of

RULES = {
    "model.regions.count": between(1, 1000),
    "model.regions.anchors": one_of("kmeans", "grid", "random"),
    "model.regions.content": one_of("zero", "anchor"),
    "loss.regions.iou_loss": one_of("l2", "l1", "huber"),
    "loss.regions.iou_queries": one_of("matched", "all"),
    "inference.scoring": one_of("product", "sum", "confidence"),
}


def fit_anchors(spans: np.ndarray, config: ConfigDict) -> Assets:
    """Clusters the training spans, [N, 2] starts and ends as fractions of their videos."""
    if config.model.regions.anchors != "kmeans":
        return {}
    found = regions.cluster_anchors(boxes.to_cxcywh(spans), config.model.regions.count, config.seed)
    return {"anchors": found.tolist()}


def anchors(assets: Assets) -> Params:
    if "anchors" not in assets:
        return {}
    return {regions.FIXED_ANCHORS: np.array(assets["anchors"], np.float32)}
