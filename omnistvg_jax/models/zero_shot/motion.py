"""How a track moves against its background. Distances are in the object's own size."""

from typing import Any

import numpy as np
from scipy.special import expit

from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops.tracking import Track

_JITTER = 0.15  # The speed that is as likely the detector's trembling as the object's moving.
_TURN = np.radians(40)
# The x, y and log size in which an object changes as it heads for each end.
_HEADINGS = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}
_HEADINGS |= {"back": (2, -1), "front": (2, 1)}


def chance(footage: VideoFeatures, track: Track, motion: str) -> float:
    """Returns how likely it is that the track does that, one of `words.MOTIONS` or a heading."""
    if len(track.samples) < 2:
        return 0.5
    steps, seconds = _steps(footage, track)
    speed, whole = float(np.mean(np.linalg.norm(steps, axis=1) / seconds)), steps.sum(0)
    if motion in ("moving", "still"):
        return _moves(speed) if motion == "moving" else 1 - _moves(speed)
    if motion in ("fast", "slow"):
        return speed / (speed + 1) if motion == "fast" else _moves(speed) / (speed + 1)
    if motion == "turning":
        first, *_, last = (part[:, :2].sum(0) for part in np.array_split(steps, 3))
        angle = abs(np.angle(complex(*first) * complex(*last).conjugate()))
        least = min(np.linalg.norm(first), np.linalg.norm(last))
        return float(expit(6 * (angle / _TURN - 1))) * _moves(float(least))
    axis, sign = _HEADINGS.get(motion, (0, 0))
    return float(expit(6 * (sign * whole[axis] / (np.linalg.norm(whole) + 0.5) - 0.3)))


def moving(footage: VideoFeatures, track: Track) -> np.ndarray:
    """Returns the chance that it moves, for each sample from its first to its last."""
    steps, seconds = _steps(footage, track)
    speeds = np.repeat(np.linalg.norm(steps, axis=1) / seconds, np.diff(track.samples))
    # A camera that moves may be following it, and its own motion is measured too roughly to say.
    followed = ~np.isnan(footage.camera[track.samples[0] + 1 : track.samples[-1] + 1, 0])
    chances = np.pad(np.where(followed, np.nan, _moves(speeds)), 1, "edge")
    return np.minimum(chances[:-1], chances[1:])


def _moves(speed: Any) -> Any:
    return speed**2 / (speed**2 + _JITTER**2)


def _steps(footage: VideoFeatures, track: Track) -> tuple[np.ndarray, np.ndarray]:
    """Returns the changes [N - 1, 3] of x, y and log size between its samples, and the seconds."""
    samples, cxcywh = np.array(track.samples), np.array(track.boxes_cxcywh)
    slid = np.nan_to_num(footage.camera[samples[0] : samples[-1] + 1]).cumsum(0)
    pixels = footage.video.width, footage.video.height
    centres = (cxcywh[:, :2] - slid[samples - samples[0]]) * pixels
    sizes = np.sqrt((cxcywh[:, 2:] * pixels).prod(1, keepdims=True))
    steps = np.hstack([np.diff(centres, axis=0) / sizes[1:], np.diff(np.log(sizes), axis=0)])
    return steps, np.diff(footage.seconds[samples])
