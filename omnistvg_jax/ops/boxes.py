"""Box geometry for NumPy and JAX arrays alike. Boxes are [..., 4] and broadcast."""

from typing import Any

Boxes = Any
_TINY = 1e-9


def to_xyxy(cxcywh: Boxes) -> Boxes:
    centre, half = cxcywh[..., :2], cxcywh[..., 2:] / 2
    return cxcywh.__array_namespace__().concat([centre - half, centre + half], axis=-1)


def to_cxcywh(xyxy: Boxes) -> Boxes:
    low, high = xyxy[..., :2], xyxy[..., 2:]
    return xyxy.__array_namespace__().concat([(low + high) / 2, high - low], axis=-1)


def iou(a_xyxy: Boxes, b_xyxy: Boxes) -> Any:
    overlap, union = _overlap_and_union(a_xyxy, b_xyxy)
    return overlap / union


def generalized_iou(a_xyxy: Boxes, b_xyxy: Boxes) -> Any:
    """IoU less the share of the enclosing box that neither box covers; in [-1, 1]."""
    xp = a_xyxy.__array_namespace__()
    overlap, union = _overlap_and_union(a_xyxy, b_xyxy)
    low = xp.minimum(a_xyxy[..., :2], b_xyxy[..., :2])
    high = xp.maximum(a_xyxy[..., 2:], b_xyxy[..., 2:])
    hull = _area(low, high).clip(min=_TINY)
    return overlap / union - (hull - union) / hull


def distance(a_cxcywh: Boxes, b_cxcywh: Boxes) -> Any:
    """L1 distance minus GIoU: DETR's matching cost with unit weights."""
    l1 = abs(a_cxcywh - b_cxcywh).sum(-1)
    return l1 - generalized_iou(to_xyxy(a_cxcywh), to_xyxy(b_cxcywh))


def _overlap_and_union(a: Boxes, b: Boxes) -> tuple[Any, Any]:
    xp = a.__array_namespace__()
    overlap = _area(xp.maximum(a[..., :2], b[..., :2]), xp.minimum(a[..., 2:], b[..., 2:]))
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - overlap
    return overlap, union.clip(min=_TINY)


def _area(low: Any, high: Any) -> Any:
    size = (high - low).clip(min=0)
    return size[..., 0] * size[..., 1]
