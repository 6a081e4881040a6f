"""Measures a track's motion against the background, in units of the object's size."""

from typing import Any

import numpy as np
from scipy.special import expit

from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures

# For each heading, the axis of (x, y, log size) that changes, and the sign of the change.
_HEADINGS = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}
_HEADINGS |= {"back": (2, -1), "front": (2, 1)}


def probability(video: VideoFeatures, track: Track, motion: str) -> float:
    """Returns the probability that the track shows a motion, which is one of `Mention.motions`."""
    if len(track) < 2:
        return 0.5
    steps, speeds = _steps(video, track)
    moving, fast = _moving(speed := speeds.mean()), speed / (speed + THRESHOLDS.fast_speed)
    by_speed = {"moving": moving, "still": 1 - moving, "fast": fast, "slow": moving * (1 - fast)}
    if motion in by_speed:
        return by_speed[motion]
    if motion == "turning":
        first, _, last = (complex(*third[:, :2].sum(0)) for third in np.array_split(steps, 3))
        turn = abs(np.angle(first * last.conjugate(), deg=True)) / THRESHOLDS.turn_degrees
        return expit(THRESHOLDS.motion_sharpness * (turn - 1)) * _moving(min(abs(first), abs(last)))
    (axis, sign), total = _HEADINGS.get(motion, (0, 0)), steps.sum(0)
    fraction = sign * total[axis] / (np.linalg.norm(total) + THRESHOLDS.heading_distance)
    return expit(THRESHOLDS.motion_sharpness * (fraction - THRESHOLDS.heading_fraction))


def moving_probabilities(video: VideoFeatures, track: Track) -> np.ndarray:
    """Returns the probability that it moves, in each frame from the track's first to its last.

    The result is NaN where the camera moves, since the camera may be following the object.
    """
    speeds = np.repeat(_steps(video, track)[1], np.diff(track.timesteps))
    is_still = np.isnan(video.camera_shifts[track.timesteps[0] + 1 : track.timesteps[-1] + 1, 0])
    between_frames = np.pad(np.where(is_still, _moving(speeds), np.nan), 1, "edge")
    return np.minimum(between_frames[:-1], between_frames[1:])


def _moving(speed: Any) -> Any:
    return speed**2 / (speed**2 + THRESHOLDS.moving_speed**2)


def _steps(video: VideoFeatures, track: Track) -> tuple[np.ndarray, np.ndarray]:
    """Returns the changes [N - 1, 3] of x, y and log size between detections, and their speeds."""
    timesteps, cxcywh = track.timesteps, track.boxes_cxcywh
    camera = np.nan_to_num(video.camera_shifts[timesteps[0] : timesteps[-1] + 1]).cumsum(0)
    pixels = video.video.width, video.video.height
    centres = (cxcywh[:, :2] - camera[timesteps - timesteps[0]]) * pixels
    sizes = np.sqrt((cxcywh[:, 2:] * pixels).prod(1, keepdims=True))
    steps = np.hstack([np.diff(centres, axis=0) / sizes[1:], np.diff(np.log(sizes), axis=0)])
    return steps, np.linalg.norm(steps, axis=1) / np.diff(video.seconds[timesteps])
