"""Box geometry for NumPy and JAX arrays alike.

Boxes are [..., 4] and broadcast. A temporal span is treated as a one-dimensional box, [..., 2].
"""

from typing import Any

Boxes = Any
_EPSILON = 1e-9


def to_xyxy(cxcywh: Boxes) -> Boxes:
    centre, size = _halves(cxcywh)
    return cxcywh.__array_namespace__().concat([centre - size / 2, centre + size / 2], axis=-1)


def to_cxcywh(xyxy: Boxes) -> Boxes:
    low, high = _halves(xyxy)
    return xyxy.__array_namespace__().concat([(low + high) / 2, high - low], axis=-1)


def apply_deltas(cxcywh: Boxes, deltas: Boxes) -> Boxes:
    """Applies R-CNN's box deltas: a shift relative to the size, and the log of a scale factor."""
    (centre, size), (shift, log_scale) = _halves(cxcywh), _halves(deltas)
    xp = deltas.__array_namespace__()
    return xp.concat([centre + shift * size, size * xp.exp(log_scale)], axis=-1)


def iou(a_xyxy: Boxes, b_xyxy: Boxes) -> Any:
    overlap, union = _overlap_and_union(a_xyxy, b_xyxy)
    return overlap / union


def share_inside(a_xyxy: Boxes, b_xyxy: Boxes) -> Any:
    """Returns the fraction of the first box's area that lies in the second."""
    return _overlap_and_union(a_xyxy, b_xyxy)[0] / _area(*_halves(a_xyxy))


def generalized_iou(a_xyxy: Boxes, b_xyxy: Boxes) -> Any:
    """Returns the IoU minus the fraction of the enclosing box that neither box covers."""
    xp = a_xyxy.__array_namespace__()
    overlap, union = _overlap_and_union(a_xyxy, b_xyxy)
    (a_low, a_high), (b_low, b_high) = _halves(a_xyxy), _halves(b_xyxy)
    hull = _area(xp.minimum(a_low, b_low), xp.maximum(a_high, b_high)).clip(min=_EPSILON)
    return overlap / union - (hull - union) / hull


def matching_cost(a_cxcywh: Boxes, b_cxcywh: Boxes) -> Any:
    """Returns the L1 distance minus the GIoU, which is DETR's box cost with unit weights."""
    l1 = abs(a_cxcywh - b_cxcywh).sum(-1)
    return l1 - generalized_iou(to_xyxy(a_cxcywh), to_xyxy(b_cxcywh))


def non_maximum_suppression(xyxy: Boxes, threshold: float, most: int) -> list[int]:
    """Returns the indices of at most `most` boxes. The boxes must be sorted by falling score."""
    kept: list[int] = []
    for index, box in enumerate(xyxy):
        if len(kept) < most and not (iou(xyxy[kept], box) > threshold).any():
            kept.append(index)
    return kept


def _halves(boxes: Boxes) -> tuple[Any, Any]:
    middle = boxes.shape[-1] // 2
    return boxes[..., :middle], boxes[..., middle:]


def _overlap_and_union(a: Boxes, b: Boxes) -> tuple[Any, Any]:
    xp = a.__array_namespace__()
    (a_low, a_high), (b_low, b_high) = _halves(a), _halves(b)
    overlap = _area(xp.maximum(a_low, b_low), xp.minimum(a_high, b_high))
    union = _area(a_low, a_high) + _area(b_low, b_high) - overlap
    return overlap, union.clip(min=_EPSILON)


def _area(low: Any, high: Any) -> Any:
    size = (high - low).clip(min=0)
    return size[..., 0] * size[..., 1] if size.shape[-1] == 2 else size[..., 0]
