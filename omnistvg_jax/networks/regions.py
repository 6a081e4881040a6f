"""The region-guided decoder and IoU-aware head (RGTR, sections 3.3 and 3.4).

OmniTube's `region` variant uses them too.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field
from scipy.cluster import vq

from omnistvg_jax.core.typed import Layers, Record
from omnistvg_jax.networks import positions
from omnistvg_jax.networks.attention import AttentionBlock, BlockSpec, FeedForwardBlock
from omnistvg_jax.networks.layers import layer_norm
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.networks.structs import SpanOutputs
from omnistvg_jax.ops import boxes

FIXED_ANCHORS = "regions/fixed_anchors"
_EPSILON = 1e-3
Anchors = Sequence[Sequence[float]]


def grid_anchors(count: int) -> np.ndarray:
    """Returns [count, 2] centres and widths from a square grid. The paper's grid has 25."""
    side = math.ceil(count**0.5)
    grid = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    return grid[np.linspace(0, len(grid) - 1, count).round().astype(int)].astype(np.float32)


def cluster_anchors(spans: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns the k-means centres of spans [N, 2], and grid anchors if there are too few."""
    centres = np.unique(spans, axis=0)
    if len(centres) > count:
        centres, _ = vq.kmeans(spans.astype(float), count, seed=seed)
    return np.concatenate([centres, grid_anchors(count)])[:count].astype(np.float32)


class RegionDecoderConfig(Record):
    layers: Layers
    count: Annotated[int, Field(ge=1, le=1000)]
    anchors: Literal["kmeans", "grid", "random"]  # Only random anchors are trained.
    static_anchors: bool
    iou_head: bool
    content: Literal["zero", "anchor"]  # The initial content queries. The paper's are zero.

    def fit(self, spans: np.ndarray, seed: int) -> Anchors:
        """Clusters the training spans, [N, 2] starts and ends as fractions of their videos."""
        if self.anchors != "kmeans":
            return ()
        return cluster_anchors(boxes.to_cxcywh(spans), self.count, seed).tolist()


def scored_spans(outputs: SpanOutputs, scoring: str) -> tuple[jax.Array, jax.Array]:
    """Returns the last layer's starts and ends [B, Q, 2], and their scores [B, Q] from 0 to 1."""
    spans, confidence = boxes.to_xyxy(outputs.spans[:, -1]), nn.sigmoid(outputs.logits[:, -1])
    if outputs.iou_logits is None or scoring == "confidence":
        return spans, confidence
    iou = nn.sigmoid(outputs.iou_logits[:, -1])
    return spans, confidence * iou if scoring == "product" else (confidence + iou) / 2


class RegionDecoder(nn.Module):
    """A DETR decoder in which each query has a static anchor and an anchor that is refined."""

    spec: BlockSpec
    config: RegionDecoderConfig

    @nn.compact
    def __call__(self, memory: jax.Array, mask: jax.Array, *, train: bool) -> SpanOutputs:
        """Decodes spans from the features [B, T, D] of the frames or clips."""
        spec, config, batch = self.spec, self.config, len(memory)
        norm = layer_norm(spec.dtype, "norm")
        anchor_code = MLP(spec.width, 2, dtype=spec.dtype, name="anchor_code")
        zeros = nn.initializers.zeros
        span_head = MLP(2, 3, output_kernel_init=zeros, dtype=spec.dtype, name="span_head")
        times = positions.progress_code(mask, spec.width)
        anchors = jnp.broadcast_to(self._anchors(), (batch, config.count, 2))
        x = jnp.zeros((batch, config.count, spec.width), spec.dtype)
        embeddings, states, spans = [], [], []
        for index in range(config.layers):
            embeddings.append(anchor_code(positions.coordinate_code(anchors, spec.width // 2)))
            if index == 0 and self.config.content == "anchor":
                x = embeddings[0]
            position = embeddings[0 if self.config.static_anchors else -1]
            x = AttentionBlock(spec, name=f"self_{index}")(x, position, train=train)
            x = AttentionBlock(spec, add_positions=False, name=f"cross_{index}")(
                x, embeddings[-1], memory=memory, memory_position=times, key_mask=mask, train=train
            )
            x = FeedForwardBlock(spec, name=f"feedforward_{index}")(x, train=train)
            states.append(norm(x))
            logits = jax.scipy.special.logit(anchors.clip(_EPSILON, 1 - _EPSILON))
            spans.append(nn.sigmoid(logits + span_head(states[-1])))
            anchors = jax.lax.stop_gradient(spans[-1])

        def head(name: str) -> jax.Array:
            return nn.Dense(1, dtype=jnp.float32, name=name)(jnp.stack(states, axis=1))[..., 0]

        iou_logits = head("iou_head") if self.config.iou_head else None
        return SpanOutputs(jnp.stack(spans, axis=1), head("class_head"), iou_logits)

    @nn.nowrap
    def _anchors(self) -> jax.Array:
        count = self.config.count
        if self.config.anchors == "random":
            return nn.sigmoid(self.param("anchors", nn.initializers.normal(1.0), (count, 2)))
        return self.param("fixed_anchors", lambda _: jnp.asarray(grid_anchors(count)))
