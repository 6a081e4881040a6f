"""Shot boundary detection by frame differences, and camera motion by phase correlation."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from omnistvg_jax.core import progress
from omnistvg_jax.media.video import Video

_THUMBNAIL_SIZE = 18, 32
_JUMP_RATIO = 1.6  # A jump's mean difference is this many times the usual one, plus the noise.
_NOISE = 2.0  # This and the next two are in 8-bit pixel values.
_MIN_CUT_MEDIAN = 10  # The median difference at a cut exceeds this.
_MAX_STILL_MEDIAN = 3  # The median difference under a still camera does not exceed this.


class ShotBoundaries(NamedTuple):
    jumps: np.ndarray  # The frames that follow a sudden change.
    cuts: np.ndarray  # Those of them in which most of the frame changed.


def find_shot_boundaries(video: Video) -> ShotBoundaries:
    frames = video.frames(range(video.num_frames), _THUMBNAIL_SIZE)
    small = progress.without_bar(frames, "Finding cuts", video.num_frames)
    diffs = (np.abs(a.astype(int) - b).max(-1) for a, b in itertools.pairwise(small))
    mean, median = np.fromiter(((s.mean(), np.median(s)) for s in diffs), "2f").reshape(-1, 2).T
    # Take the third largest of 13 as the usual difference, since some videos repeat each frame.
    usual = ndimage.rank_filter(mean, -3, size=13, mode="constant")
    jumps = mean > _JUMP_RATIO * (usual + _NOISE)
    cuts = jumps & (median > _MIN_CUT_MEDIAN)
    return ShotBoundaries(np.flatnonzero(jumps) + 1, np.flatnonzero(cuts) + 1)


def find_shots(video: Video) -> list[range]:
    """Returns the frames of each shot, in order."""
    edges = 0, *find_shot_boundaries(video).cuts.tolist(), video.num_frames
    return [range(*ends) for ends in itertools.pairwise(edges)]


def camera_shift(before: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    """Returns the (x, y) shift of a square grey frame, as a fraction of it, or None if still."""
    if np.median(np.abs(after - before)) <= _MAX_STILL_MEDIAN:
        return None
    side = len(before)
    window = np.outer(np.hanning(side), np.hanning(side))
    old, new = (np.fft.rfft2((x - x.mean()) * window) for x in (before, after))
    match = np.fft.irfft2(np.exp(1j * np.angle(new * old.conj())))
    return np.fft.fftfreq(side)[[*np.unravel_index(match.argmax(), match.shape)][::-1]]
