"""Where a video is cut, and how its camera moves."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from omnistvg_jax.core import progress
from omnistvg_jax.media.video import Video

_SMALL = 18, 32
_JUMP = 1.6  # How many times the usual change between two frames makes a jump.
_NOISE = 2.0  # Levels of 255.
_REPLACED = 10  # The levels by which half of the picture changes at a cut.
_STEADY = 3  # Those by which half of it changes under a still camera, at most.


class ShotBoundaries(NamedTuple):
    """Each holds the frames that follow one."""

    jumps: np.ndarray  # Something changes at once.
    cuts: np.ndarray  # Most of the picture does.


def find_shot_boundaries(video: Video) -> ShotBoundaries:
    frames = video.frames(range(video.num_frames), _SMALL)
    small = progress.without_bar(frames, "Finding cuts", video.num_frames)
    steps = (np.abs(a.astype(int) - b).max(-1) for a, b in itertools.pairwise(small))
    mean, median = np.fromiter(((s.mean(), np.median(s)) for s in steps), "2f").reshape(-1, 2).T
    # The usual change is a high one, since some videos show each picture several times.
    usual = ndimage.rank_filter(mean, -3, size=13, mode="constant")
    jumps = mean > _JUMP * (usual + _NOISE)
    return ShotBoundaries(
        np.flatnonzero(jumps) + 1, np.flatnonzero(jumps & (median > _REPLACED)) + 1
    )


def camera_shift(before: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    """Returns how far a grey square has slid, as x and y in its sides; None for a still camera."""
    if np.median(np.abs(after - before)) <= _STEADY:
        return None
    side = len(before)
    window = np.outer(np.hanning(side), np.hanning(side))
    old, new = (np.fft.rfft2((x - x.mean()) * window) for x in (before, after))
    match = np.fft.irfft2(np.exp(1j * np.angle(new * old.conj())))
    return np.fft.fftfreq(side)[[*np.unravel_index(match.argmax(), match.shape)][::-1]]
