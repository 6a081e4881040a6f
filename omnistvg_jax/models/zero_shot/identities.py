"""Links detections at uneven times, and keeps the identities of objects that hide each other."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from omnistvg_jax.models.zero_shot import tracking
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Detections, Track
from omnistvg_jax.ops import boxes


class DetectedFrame(NamedTuple):
    """One frame's N detections. Their `timesteps` are frame numbers."""

    seconds: float
    found: Detections
    appearance: np.ndarray  # [N, D] unit vectors, from the detector
    colours: np.ndarray  # [N, bins] unit vectors


@dataclasses.dataclass(eq=False)
class _Object:
    rows: list[int]  # In the table of all frames' detections.
    seconds: float
    clear_seconds: float  # When it was last seen with no other object's box on its own.
    box: np.ndarray  # Of the whole object, even while a part of it is hidden.
    appearance: np.ndarray  # These two change only while no other object overlaps it.
    colours: np.ndarray
    velocity: np.ndarray | None = None
    occluder: "_Object | None" = None

    def predict(self, seconds: float) -> np.ndarray:
        shift = 0 if self.velocity is None else self.velocity * (seconds - self.seconds)
        return np.hstack([self.box[:2] + shift, self.box[2:]])

    def costs(self, frame: DetectedFrame) -> np.ndarray:
        """It has kept its velocity or, at a cost, has stopped or has stayed with its occluder."""
        cxcywh, size = frame.found.boxes_cxcywh, self.box[2:]
        places = [self.predict(frame.seconds), self.box, (self.occluder or self).box]
        reach = np.sqrt(size.prod()) * (THRESHOLDS.new_track_reach if len(self.rows) == 1 else 1)
        distances = np.linalg.norm((cxcywh[:, None] - places)[..., :2], axis=-1) / reach
        distances[:, 1:] += THRESHOLDS.turn_cost
        return (
            distances.min(1)
            + tracking.mismatch(frame.found, size, frame.appearance @ self.appearance)
            + THRESHOLDS.colour_cost * (1 - frame.colours @ self.colours)
            + THRESHOLDS.gap_cost * (frame.seconds - self.seconds)
            + THRESHOLDS.newcomer_cost / len(self.rows)
        )

    def update(self, frame: DetectedFrame, index: int, is_clear: bool) -> None:
        box, elapsed = frame.found.boxes_cxcywh[index], frame.seconds - self.seconds
        rate = elapsed / (elapsed + THRESHOLDS.velocity_seconds)
        if is_clear:
            self.occluder, self.clear_seconds = None, frame.seconds
            self.appearance = unit(self.appearance + frame.appearance[index])
            self.colours = unit(2 * self.colours + frame.colours[index])
        elif frame.seconds - self.clear_seconds < THRESHOLDS.max_overlap_seconds:
            # The box may hold both objects or a part of one, which leaves the centre some play.
            play = np.abs(box[2:] - self.box[2:]) / 2
            centre = self.predict(frame.seconds)[:2].clip(box[:2] - play, box[:2] + play)
            box = np.hstack([centre, self.box[2:]])
            rate *= THRESHOLDS.hidden_rate
        velocity = (box[:2] - self.box[:2]) / elapsed
        if self.velocity is not None:
            velocity = self.velocity + rate * (velocity - self.velocity)
        self.seconds, self.box, self.velocity = frame.seconds, box, velocity


def link(frames: Iterable[DetectedFrame]) -> list[Track]:
    """Is `tracking.link_detections` with colours, and with a memory of who is behind whom."""
    tables, track_rows, active = [], [], list[_Object]()
    first_row, previous = 0, -np.inf
    for frame in frames:
        seconds, found = frame.seconds, frame.found
        oldest = min(seconds - THRESHOLDS.max_gap_seconds, previous)
        active = [one for one in active if one.seconds >= oldest]
        costs = np.reshape([one.costs(frame) for one in active], (len(active), len(found)))
        pairs = tracking.match(costs, THRESHOLDS.max_close_link_cost)
        owners = {index: active[row] for row, index in pairs}
        places = {one: one.predict(seconds) for one in active if len(one.rows) > 1}
        places |= {one: found.boxes_cxcywh[index] for index, one in owners.items() if one in places}
        overlaps = _overlaps(found.boxes_cxcywh[:, None], np.reshape([*places.values()], (-1, 4)))
        for index, box in enumerate(found.boxes_cxcywh):
            owner, touched = owners.get(index), zip(places, overlaps[index], strict=True)
            others = [one for one, is_touched in touched if is_touched and one is not owner]
            least = THRESHOLDS.hidden_start_score if others else THRESHOLDS.close_start_score
            if owner:
                owner.update(frame, index, is_clear=not others)
                owner.rows.append(first_row + index)
                for other in others:
                    other.occluder = owner
            elif found.scores[index] >= least:
                track_rows.append(rows := [first_row + index])
                looks = frame.appearance[index], frame.colours[index]
                active.append(_Object(rows, seconds, seconds, box, *looks))
        tables.append(found)
        previous, first_row = seconds, first_row + len(found)
    detections = tracking.concatenate(tables)
    return [detections[rows] for rows in track_rows if detections.scores[rows].max() >= 1]


def are_alike_in_size(a_cxcywh: np.ndarray, b_cxcywh: np.ndarray) -> np.ndarray:
    """A part of an object, or a group that holds it, cannot be mistaken for it."""
    ratios = a_cxcywh[..., 2:].prod(-1) / b_cxcywh[..., 2:].prod(-1)
    return np.maximum(ratios, 1 / ratios) < THRESHOLDS.max_area_ratio


def _overlaps(a_cxcywh: np.ndarray, b_cxcywh: np.ndarray) -> np.ndarray:
    ious = boxes.iou(boxes.to_xyxy(a_cxcywh), boxes.to_xyxy(b_cxcywh))
    return (ious > THRESHOLDS.clear_iou) & are_alike_in_size(a_cxcywh, b_cxcywh)


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
