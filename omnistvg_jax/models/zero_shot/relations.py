"""Checks from boxes how the subject lies in relation to the next object that a sentence names."""

import numpy as np
from scipy.special import expit

from omnistvg_jax.language.parser import Mention
from omnistvg_jax.models.zero_shot.checks import Check
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.track_features import place_coordinates
from omnistvg_jax.models.zero_shot.tracking import Detections
from omnistvg_jax.ops import boxes

_SIDES = "left", "right", "top", "bottom"  # Boxes do not show which object is in front.


def is_checked(mention: Mention) -> bool:
    return mention.touches or mention.relation in (*_SIDES, "near")


def check(mention: Mention, subject: Detections, other: PhraseDetections) -> list[Check]:
    """Takes the best fit in any of the subject's frames, to any candidate for the other object."""
    video, fits = other.video.video, []
    scale = np.tile([video.width, video.height], 2) / max(video.width, video.height)
    for timestep, box in zip(subject.timesteps.tolist(), subject.boxes_cxcywh, strict=True):
        found = other.in_frame(timestep).boxes_cxcywh
        differs = boxes.iou(boxes.to_xyxy(found), boxes.to_xyxy(box)) < THRESHOLDS.same_object_iou
        fits += list(_fit(mention, box * scale, found[differs] * scale))
    part = f"{mention.link} {other.mention.phrase.text}"
    return [Check(part, "relation", {"fit": float(max(fits))})] if fits else []


def _fit(mention: Mention, cxcywh: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns a value from 0 to 1 for each of the other boxes [N, 4]."""
    if mention.touches:
        a, b = boxes.to_xyxy(cxcywh), boxes.to_xyxy(others)
        shared = np.maximum(boxes.share_inside(a, b), boxes.share_inside(b, a))
        return (shared / THRESHOLDS.touching_share).clip(max=1)
    if mention.relation == "near":
        offsets, sizes = cxcywh[:2] - others[:, :2], (cxcywh[2:] + others[:, 2:]) / 2
        gaps = np.linalg.norm((np.abs(offsets) - sizes).clip(min=0), axis=1) / sizes.max(1)
        return (2 - gaps / THRESHOLDS.near_gap).clip(0, 1)
    own, theirs = (place_coordinates(x)[mention.relation] for x in (cxcywh[None], others))
    return expit((own - theirs) / THRESHOLDS.side_temperature)
