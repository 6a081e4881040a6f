"""Tracking by detection: links the detections of consecutive frames into tracks."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.ops import boxes

_MAX_COST = 2.0  # The largest matching cost, in units of the object's size.
_MAX_GAP_SECONDS = 2.0  # How long a track stays active without a detection.


class Detections(NamedTuple):
    """The detections in one sampled frame."""

    seconds: float
    boxes_cxcywh: np.ndarray  # [N, 4]
    relative_scores: np.ndarray  # [N] score / threshold. Below 1, a box cannot start a track.
    embeddings: np.ndarray  # [N, D] appearance, L2-normalised
    logits: np.ndarray  # [N, K] copied into the tracks, and not used for matching


@dataclasses.dataclass
class Track:
    samples: list[int]  # The indices of the sampled frames in which the object was detected.
    boxes_cxcywh: list[np.ndarray]
    relative_scores: list[float]
    logits: list[np.ndarray]

    def detection_ids(self) -> Iterator[tuple[int, bytes]]:
        """Yields a hashable id for each box. Tracks that share a detection share its id."""
        return zip(self.samples, (box.tobytes() for box in self.boxes_cxcywh), strict=True)


@dataclasses.dataclass
class _ActiveTrack:
    track: Track
    seconds: float
    embedding: np.ndarray
    velocity: np.ndarray | None = None

    def costs(self, detections: Detections) -> np.ndarray:
        """Returns the cost [N] of each detection, under a constant-velocity motion model."""
        box, elapsed = self.track.boxes_cxcywh[-1], detections.seconds - self.seconds
        centre = box[:2] + (0 if self.velocity is None else self.velocity * elapsed)
        radius = np.sqrt(box[2:].prod()) * (1.5 if self.velocity is None else 1)
        moved = np.linalg.norm(detections.boxes_cxcywh[:, :2] - centre, axis=1) / radius
        resized = np.abs(np.log(detections.boxes_cxcywh[:, 2:] / box[2:])).sum(1)
        changed = 1 - detections.embeddings @ self.embedding
        weak = -np.log(detections.relative_scores.clip(max=3) / 3)
        return moved + 0.8 * resized + 4 * changed + 0.3 * weak + 0.2 * elapsed

    def update(self, detections: Detections, index: int) -> None:
        step = detections.boxes_cxcywh[index, :2] - self.track.boxes_cxcywh[-1][:2]
        speed = step / (detections.seconds - self.seconds)
        self.velocity = speed if self.velocity is None else (speed + self.velocity) / 2
        embedding = self.embedding + detections.embeddings[index]
        self.seconds, self.embedding = detections.seconds, embedding / np.linalg.norm(embedding)


def link_detections(frames: Iterable[Detections]) -> list[Track]:
    """Matches each frame's detections to the active tracks by motion, size and appearance."""
    tracks: list[Track] = []
    active: list[_ActiveTrack] = []
    previous = -np.inf
    for sample, detections in enumerate(frames):
        oldest = min(detections.seconds - _MAX_GAP_SECONDS, previous)
        active = [state for state in active if state.seconds >= oldest]
        previous, count = detections.seconds, len(detections.relative_scores)
        costs = np.reshape([state.costs(detections) for state in active], (len(active), count))
        pairs = zip(*linear_sum_assignment(costs.clip(max=_MAX_COST)), strict=True)
        matches = {index: active[row] for row, index in pairs if costs[row, index] < _MAX_COST}
        for index in range(count):
            if index in matches:
                matches[index].update(detections, index)
                track = matches[index].track
            elif detections.relative_scores[index] >= 1:
                tracks.append(track := Track([], [], [], []))
                embedding = detections.embeddings[index].copy()
                active.append(_ActiveTrack(track, detections.seconds, embedding))
            else:
                continue
            track.samples.append(sample)
            track.boxes_cxcywh.append(detections.boxes_cxcywh[index].copy())
            track.relative_scores.append(float(detections.relative_scores[index]))
            track.logits.append(detections.logits[index].copy())
    return tracks


def merge_tracks(tracks: list[Track], count: int) -> list[Track]:
    """Keeps at most `count` tracks, and extends them with the boxes of the remaining ones."""
    merged: list[Track] = []
    for track in tracks:
        after = [n for n, t in enumerate(merged) if _are_disjoint(t, track) and _gap(t, track) < 0]
        if len(merged) < count and not after:
            merged.append(track)
            continue
        gains = {
            n: (len(_rows_outside(merged[n], track)), -_gap(merged[n], track))
            for n in after or range(len(merged))
        }
        extended = merged[best := max(gains, key=gains.__getitem__)]
        rows = sorted([*_rows(extended), *_rows_outside(extended, track)], key=lambda row: row[0])
        merged[best] = Track(*map(list, zip(*rows, strict=True)))
    return merged


def slice_track(track: Track, samples: range) -> Track | None:
    rows = [row for row in _rows(track) if row[0] in samples]
    return Track(*map(list, zip(*rows, strict=True))) if rows else None


def _rows(track: Track) -> list[tuple[Any, ...]]:
    return list(zip(*vars(track).values(), strict=True))


def _rows_outside(track: Track, other: Track) -> list[tuple[Any, ...]]:
    return [row for row in _rows(other) if not track.samples[0] <= row[0] <= track.samples[-1]]


def _are_disjoint(a: Track, b: Track) -> bool:
    return a.samples[-1] < b.samples[0] or b.samples[-1] < a.samples[0]


def _gap(a: Track, b: Track) -> float:
    """Compares the earlier track's last box with the later one's first. Below 0 means close."""
    earlier, later = sorted((a, b), key=lambda track: track.samples[0])
    return float(boxes.matching_cost(earlier.boxes_cxcywh[-1], later.boxes_cxcywh[0]))
