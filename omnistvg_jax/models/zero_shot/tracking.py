"""Links detections into tracks by Hungarian matching on motion, size and appearance."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.ops import boxes


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """A table of N detections, whose rows can be indexed like an array's."""

    timesteps: np.ndarray  # [N] the sampled frame of each detection
    patches: np.ndarray  # [N] its index among the detector's patches of that frame
    boxes_cxcywh: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N] in a track, relative to the score that starts a track
    logits: np.ndarray  # [N, prompts]

    def __len__(self) -> int:
        return len(self.timesteps)

    def __getitem__(self, rows: Any) -> "Detections":
        return Detections(*(column[rows] for column in vars(self).values()))

    def ids(self) -> list[tuple[int, int]]:
        """Returns each row's (timestep, patch), which identifies it across tracks and phrases."""
        return list(zip(self.timesteps.tolist(), self.patches.tolist(), strict=True))


Track = Detections  # The detections of one object, in order of time.


def concatenate(tables: Iterable[Detections]) -> Detections:
    columns = zip(*(vars(table).values() for table in tables), strict=True)
    return Detections(*map(np.concatenate, columns))


def mismatch(found: Detections, size: np.ndarray, similarity: np.ndarray) -> np.ndarray:
    """Returns what a link to each detection costs for its size, its appearance and its score."""
    confidence = (found.scores / THRESHOLDS.confident_score).clip(max=1)
    return (
        THRESHOLDS.size_cost * np.abs(np.log(found.boxes_cxcywh[:, 2:] / size)).sum(1)
        + THRESHOLDS.appearance_cost * (1 - similarity)
        - THRESHOLDS.low_score_cost * np.log(confidence)
    )


@dataclasses.dataclass
class _TrackState:
    rows: list[int]  # The track's rows in the table of all frames' detections.
    seconds: float
    box: np.ndarray
    appearance: np.ndarray
    velocity: np.ndarray | None = None

    def costs(self, seconds: float, found: Detections, appearance: np.ndarray) -> np.ndarray:
        """Returns the cost of linking each detection, if the object keeps its velocity."""
        elapsed, is_new = seconds - self.seconds, self.velocity is None
        centre = self.box[:2] + (0 if self.velocity is None else self.velocity * elapsed)
        reach = np.sqrt(self.box[2:].prod()) * (THRESHOLDS.new_track_reach if is_new else 1)
        return (
            np.linalg.norm(found.boxes_cxcywh[:, :2] - centre, axis=1) / reach
            + mismatch(found, self.box[2:], appearance @ self.appearance)
            + THRESHOLDS.gap_cost * elapsed
        )

    def update(self, row: int, seconds: float, box: np.ndarray, appearance: np.ndarray) -> None:
        velocity = (box[:2] - self.box[:2]) / (seconds - self.seconds)
        self.velocity = velocity if self.velocity is None else (velocity + self.velocity) / 2
        total = self.appearance + appearance
        self.seconds, self.box, self.appearance = seconds, box, total / np.linalg.norm(total)
        self.rows.append(row)


def match(costs: np.ndarray, limit: float) -> list[tuple[int, int]]:
    """Returns the pairs (track, detection) of least total cost, each of which is below `limit`."""
    pairs = zip(*linear_sum_assignment(costs.clip(max=limit)), strict=True)
    return [pair for pair in pairs if costs[pair] < limit]


def link_detections(frames: Iterable[tuple[float, Detections, np.ndarray]]) -> list[Track]:
    """Takes each frame's time in seconds, its detections, and their unit embeddings [N, D]."""
    tables, track_rows = [], []
    active: list[_TrackState] = []
    previous, first_row, limit = -np.inf, 0, THRESHOLDS.max_link_cost
    for seconds, found, appearance in frames:
        oldest = min(seconds - THRESHOLDS.max_gap_seconds, previous)
        active = [state for state in active if state.seconds >= oldest]
        costs = np.array([state.costs(seconds, found, appearance) for state in active])
        costs = costs.reshape(len(active), len(found))
        matches = {index: active[track] for track, index in match(costs, limit)}
        for index, box in enumerate(found.boxes_cxcywh):
            if index in matches:
                matches[index].update(first_row + index, seconds, box, appearance[index])
            elif found.scores[index] >= 1:
                track_rows.append(rows := [first_row + index])
                active.append(_TrackState(rows, seconds, box, appearance[index]))
        tables.append(found)
        previous, first_row = seconds, first_row + len(found)
    detections = concatenate(tables)
    return [detections[rows] for rows in track_rows]


def merge_tracks(tracks: list[Track], count: int) -> list[Track]:
    """Keeps the first `count` objects, and extends their tracks in time with the other tracks."""
    merged: list[Track] = []
    for track in tracks:
        resumed = [
            n for n, t in enumerate(merged) if _are_disjoint(t, track) and _gap(t, track) < 0
        ]
        if len(merged) < count and not resumed:
            merged.append(track)
            continue
        best = max(
            resumed or range(len(merged)),
            key=lambda n: (len(_outside(track, merged[n])), -_gap(merged[n], track)),
        )
        extended = concatenate([merged[best], _outside(track, merged[best])])
        merged[best] = extended[extended.timesteps.argsort()]
    return merged


def _outside(track: Track, other: Track) -> Track:
    return track[(track.timesteps < other.timesteps[0]) | (track.timesteps > other.timesteps[-1])]


def _are_disjoint(a: Track, b: Track) -> bool:
    return a.timesteps[-1] < b.timesteps[0] or b.timesteps[-1] < a.timesteps[0]


def _gap(a: Track, b: Track) -> float:
    """Returns L1 minus GIoU between the earlier track's last box and the later one's first."""
    earlier, later = sorted((a, b), key=lambda track: track.timesteps[0])
    return float(boxes.matching_cost(earlier.boxes_cxcywh[-1], later.boxes_cxcywh[0]))
