"""The padded targets of one example, and a random example."""

from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core.arrays import Batch, pad
from omnistvg_jax.models.base import Rng
from omnistvg_jax.models.omnitube.config import TubeConfig
from omnistvg_jax.networks.structs import TubeInputs, TubeTargets
from omnistvg_jax.ops import augment
from omnistvg_jax.pipelines.records import TubeLabels

_BENCHMARK_TOKENS = 30  # The paper's sentence length.


def targets(
    labels: TubeLabels, classes: Sequence[int], config: TubeConfig, rng: Rng, frames: int
) -> tuple[np.ndarray, TubeTargets]:
    """Draws a random crop and flip, the `view`, and returns it with the targets in that view."""
    queries, settings = config.model.num_queries, config.augment
    # Only a run from an earlier release can have more objects than queries.
    kept = np.argsort(-labels.box_mask.sum(0), kind="stable")[:queries]
    boxes, box_mask = labels.boxes_cxcywh[:, kept], labels.box_mask[:, kept]
    view = augment.sample_view(boxes[box_mask], rng, min_crop=settings.min_crop, flip=settings.flip)
    return view, TubeTargets(
        boxes_cxcywh=pad(augment.boxes_in_view(boxes, view), frames, queries),
        box_mask=pad(box_mask, frames, queries),
        classes=pad(np.array(classes, np.int32)[kept], queries),
        span=labels.span,
    )


def fake_example(config: TubeConfig, rng: Rng, frames: int) -> Batch:
    """Returns a random example with three objects in the middle half of its frames."""
    model, canvas = config.model, config.data.canvas
    queries, span = model.num_queries, np.array([frames // 4, (3 * frames - 1) // 4], np.int32)
    inside = (np.arange(frames) >= span[0]) & (np.arange(frames) <= span[1])
    inputs = TubeInputs(
        frames=rng.integers(256, size=(frames, *canvas, 3), dtype=np.uint8),
        frame_mask=np.ones(frames, bool),
        tokens=rng.integers(model.text.vocabulary, size=_BENCHMARK_TOKENS, dtype=np.int32),
        token_mask=np.ones(_BENCHMARK_TOKENS, bool),
        token_words=np.arange(_BENCHMARK_TOKENS, dtype=np.int32),
        view=np.array([0.9, 0.1, 0.1, 0.9], np.float32),
    )
    targets = TubeTargets(
        boxes_cxcywh=rng.uniform(0.2, 0.6, (frames, queries, 4)).astype(np.float32),
        box_mask=inside[:, None] & (np.arange(queries) < 3),
        classes=np.arange(queries, dtype=np.int32) % min(model.max_words, _BENCHMARK_TOKENS),
        span=span,
    )
    return Batch(inputs, targets)
