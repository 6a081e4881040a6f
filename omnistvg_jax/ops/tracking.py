"""Links detections, whose number varies from frame to frame, into tracks."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.ops import boxes

_WORST_COST = 2.0  # In units of the object's own size.
_LONGEST_GAP = 2.0  # Seconds for which a hidden object is remembered.


class Detections(NamedTuple):
    seconds: float
    boxes_cxcywh: np.ndarray  # [N, 4]
    relative_scores: (
        np.ndarray
    )  # [N] scores over the threshold. Below 1, they only continue a track.
    looks: np.ndarray  # [N, D] unit vectors
    logits: np.ndarray  # [N, K] which the tracks carry along


@dataclasses.dataclass
class Track:
    samples: list[int]
    boxes_cxcywh: list[np.ndarray]
    relative_scores: list[float]
    logits: list[np.ndarray]

    def detection_ids(self) -> Iterator[tuple[int, bytes]]:
        """Yields a name for each of its boxes, which is the same in any track that has it."""
        return zip(self.samples, (box.tobytes() for box in self.boxes_cxcywh), strict=True)


@dataclasses.dataclass
class _Live:
    track: Track
    seconds: float
    look: np.ndarray
    velocity: np.ndarray | None = None

    def costs(self, found: Detections) -> np.ndarray:
        """Compares each detection with where the object would be if it kept its speed."""
        box, elapsed = self.track.boxes_cxcywh[-1], found.seconds - self.seconds
        centre = box[:2] + (0 if self.velocity is None else self.velocity * elapsed)
        reach = np.sqrt(box[2:].prod()) * (1.5 if self.velocity is None else 1)
        moved = np.linalg.norm(found.boxes_cxcywh[:, :2] - centre, axis=1) / reach
        resized = np.abs(np.log(found.boxes_cxcywh[:, 2:] / box[2:])).sum(1)
        changed = 1 - found.looks @ self.look
        weak = -np.log(found.relative_scores.clip(max=3) / 3)
        return moved + 0.8 * resized + 4 * changed + 0.3 * weak + 0.2 * elapsed

    def follow(self, found: Detections, index: int) -> None:
        step = found.boxes_cxcywh[index, :2] - self.track.boxes_cxcywh[-1][:2]
        speed = step / (found.seconds - self.seconds)
        self.velocity = speed if self.velocity is None else (speed + self.velocity) / 2
        look = self.look + found.looks[index]
        self.seconds, self.look = found.seconds, look / np.linalg.norm(look)


def link_detections(frames: Iterable[Detections]) -> list[Track]:
    """Matches each frame's detections to the live tracks by motion, size and look."""
    tracks: list[Track] = []
    live: list[_Live] = []
    previous = -np.inf
    for sample, found in enumerate(frames):
        live = [o for o in live if o.seconds >= min(found.seconds - _LONGEST_GAP, previous)]
        previous, count = found.seconds, len(found.relative_scores)
        costs = np.reshape([one.costs(found) for one in live], (len(live), count))
        pairs = zip(*linear_sum_assignment(costs.clip(max=_WORST_COST)), strict=True)
        owners = {index: live[row] for row, index in pairs if costs[row, index] < _WORST_COST}
        for index in range(count):
            if index in owners:
                owners[index].follow(found, index)
                track = owners[index].track
            elif found.relative_scores[index] >= 1:
                tracks.append(track := Track([], [], [], []))
                live.append(_Live(track, found.seconds, found.looks[index].copy()))
            else:
                continue
            track.samples.append(sample)
            track.boxes_cxcywh.append(found.boxes_cxcywh[index].copy())
            track.relative_scores.append(float(found.relative_scores[index]))
            track.logits.append(found.logits[index].copy())
    return tracks


def merge_tracks(tracks: list[Track], count: int) -> list[Track]:
    """Makes at most `count` tracks: the first, continued by others where they were lost."""
    joined: list[Track] = []
    for track in tracks:
        after = [n for n, t in enumerate(joined) if _apart(t, track) and _gap(t, track) < 0]
        if len(joined) < count and not after:
            joined.append(track)
            continue
        gains = {
            n: (len(_outside(joined[n], track)), -_gap(joined[n], track))
            for n in after or range(len(joined))
        }
        extended = joined[best := max(gains, key=gains.__getitem__)]
        rows = sorted([*_rows(extended), *_outside(extended, track)], key=lambda row: row[0])
        joined[best] = Track(*map(list, zip(*rows, strict=True)))
    return joined


def slice_track(track: Track, samples: range) -> Track | None:
    rows = [row for row in _rows(track) if row[0] in samples]
    return Track(*map(list, zip(*rows, strict=True))) if rows else None


def _rows(track: Track) -> list[tuple[Any, ...]]:
    return list(zip(*vars(track).values(), strict=True))


def _outside(track: Track, other: Track) -> list[tuple[Any, ...]]:
    return [row for row in _rows(other) if not track.samples[0] <= row[0] <= track.samples[-1]]


def _apart(a: Track, b: Track) -> bool:
    return a.samples[-1] < b.samples[0] or b.samples[-1] < a.samples[0]


def _gap(a: Track, b: Track) -> float:
    """Returns how far the later track starts from the earlier's end; below 0 if they overlap."""
    earlier, later = sorted((a, b), key=lambda track: track.samples[0])
    return float(boxes.matching_cost(earlier.boxes_cxcywh[-1], later.boxes_cxcywh[0]))
