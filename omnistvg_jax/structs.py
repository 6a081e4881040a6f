"""Arrays that pass between the pipeline, the models and the losses.

Axes: B videos, T frames, H W pixels, L tokens, Q queries, N targets, K decoder layers,
C classes, D features. A mask is True for real data, and padding comes last.
"""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct

# A NumPy array on the host, a JAX array on a device, or a ShapeDtypeStruct.
Array = Any
# Parameters by their path, such as "encoder/layer_0/attention/norm/scale".
Params = dict[str, Array]


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Tells whether a parameter's path fits one of the patterns, in which `*` is any text."""
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


class Batch(struct.PyTreeNode):
    """What a training step reads. Inference is given `inputs` alone."""

    inputs: Any
    targets: Any
    place: Array = None  # [B] each video's index in the step's global batch; -1 for padding


class TubeInputs(struct.PyTreeNode):
    frames: Array  # [B, T, H, W, 3] uint8 RGB
    frame_mask: Array  # [B, T]
    tokens: Array  # [B, L] int32
    token_mask: Array  # [B, L]
    view: Array | None = None  # [B, 4] training's crop and flip; see preprocessing/augment.py


class TubeTargets(struct.PyTreeNode):
    boxes_cxcywh: Array  # [B, T, N, 4] fractions of the frame
    box_mask: Array  # [B, T, N]
    classes: Array  # [B, N] word position or category
    span: Array  # [B, 2] first and last sampled frame of the event, both included


class Proposals(struct.PyTreeNode):
    """What each cell of the appearance map offers as an anchor."""

    logits: Array  # [B, T, h, w] "the centre of a named object is here"
    boxes_cxcywh: Array  # [B, T, h, w, 4]


class TubeOutputs(struct.PyTreeNode):
    """Float32 predictions of every decoder layer."""

    boxes_cxcywh: Array  # [B, K, T, Q, 4]
    class_logits: Array  # [B, K, T, Q, C + 1]; the last class is "no object"
    boundary_logits: Array  # [B, K, T, 2] start and end
    inside_logits: Array  # [B, K, T]
    proposals: Proposals | None  # Only with text anchors.


def stack(examples: Sequence[Any], rows: int) -> Any:
    """Stacks examples into `rows` rows. The spare rows are zeros, so their masks are False."""

    def fill(*leaves: np.ndarray) -> np.ndarray:
        batch = np.zeros((rows, *leaves[0].shape), leaves[0].dtype)
        np.stack(leaves, out=batch[: len(leaves)])
        return batch

    return jax.tree.map(fill, *examples)


def pad(array: np.ndarray, *sizes: int) -> np.ndarray:
    """Appends zeros until the leading axes have these sizes."""
    padded = np.zeros((*sizes, *array.shape[len(sizes) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
