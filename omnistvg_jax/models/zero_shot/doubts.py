"""Measures, between each two frames of a track, how much another frame could change it."""

import numpy as np

from omnistvg_jax.models.zero_shot import identities
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Track


def motion(track: Track, frames: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Estimates how far, in its own sizes, an object strays from the line between two frames.

    Args:
        track: its `timesteps` are frame numbers.
        frames: [T] the frames in which the detector has run.
        seconds: [T - 1] the times between them.
    """
    velocities = _velocities(track, frames, seconds)
    changes = np.pad(np.abs(np.diff(velocities, axis=0)).max(1), 1)
    # A step much longer than the object counts too, since it may lead to another object.
    speeds = np.abs(velocities).max(1)
    return np.maximum.reduce([changes[:-1] / 4, changes[1:] / 4, speeds / 8]) * seconds


def end_speeds(track: Track, frames: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Returns an object's speed in its own sizes, between the first frames and between the last."""
    return np.abs(_velocities(track, frames, seconds)[[0, -1]]).max(1)


def passing(a: Track, b: Track, frames: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Returns how far two objects move past each other between two frames, if they may touch.

    The neighbouring speeds count too, since two tracks that were exchanged seem to stand still.
    """
    one, other = _boxes_at(a, frames), _boxes_at(b, frames)
    offsets = _offsets(one, other)
    speeds = np.pad(np.abs(np.diff(offsets, axis=0)).max(1) / seconds, 1)
    steps = np.maximum.reduce([speeds[:-2], speeds[1:-1], speeds[2:]]) * seconds
    gaps = np.abs(offsets).max(1) - 1
    may_touch = gaps[:-1] + gaps[1:] < THRESHOLDS.passing_reach * steps
    is_there = (frames[1:] >= b.timesteps[0]) & (frames[:-1] <= b.timesteps[-1])
    return steps * (may_touch & is_there & identities.are_alike_in_size(one, other)[1:])


def are_two_objects(a: Track, b: Track) -> bool:
    """Two tracks that are never seen apart at one time may be parts or pieces of one object's."""
    _, rows_a, rows_b = np.intersect1d(a.timesteps, b.timesteps, True, return_indices=True)
    return bool((np.abs(_offsets(a.boxes_cxcywh[rows_a], b.boxes_cxcywh[rows_b])) > 1).any())


def _boxes_at(track: Track, frames: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(frames, track.timesteps, x) for x in track.boxes_cxcywh.T], -1)


def _offsets(a_cxcywh: np.ndarray, b_cxcywh: np.ndarray) -> np.ndarray:
    """Returns the offsets [N, 2] of the boxes' centres, which are 1 where the boxes would touch."""
    return 2 * (a_cxcywh[:, :2] - b_cxcywh[:, :2]) / (a_cxcywh[:, 2:] + b_cxcywh[:, 2:])


def _velocities(track: Track, frames: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    cxcywh = _boxes_at(track, frames)
    return _offsets(cxcywh[1:], cxcywh[:-1]) / seconds[:, None]
