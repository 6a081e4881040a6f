"""The timestamps of a video's frames, and the two ways to number those frames.

The first is decoding order. The second is that of `ffmpeg -f rawvideo`, with which BOSTVG's authors
read their videos. It repeats and drops frames to keep a constant rate, so the two differ if the
rate varies or the video stream starts after the audio.
"""

import dataclasses

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError

FRAME_COUNT_TOLERANCE = 2  # Two programs' frame counts for one video may differ by this much.
_MAX_DRIFT = 1.1  # FFmpeg repeats or drops a frame when its output is off by this many frames.


@dataclasses.dataclass(frozen=True, eq=False)
class FrameTiming:
    """Maps frame numbers to the file's frames and to seconds."""

    starts: np.ndarray  # The timestamp of each of the file's frames.
    last_duration: float  # The seconds for which the last frame is shown.
    nominal_fps: float
    count: int | None  # A record's `img_num`, which selects the numbering.
    segment: tuple[int, int] | None
    has_timestamps: bool  # False if the file's were unusable, so that `starts` is made up.
    delay: float  # The seconds of audio before the first frame. They do not count towards `fps`.
    fps: float
    file_indices: np.ndarray  # [N] the file's frame for each frame number.
    times: np.ndarray  # [N + 1] the start of each frame number in seconds, and then the end.

    @classmethod
    def build(
        cls,
        starts: np.ndarray,
        last: float,
        rate: float,
        count: int | None,
        segment: tuple[int, int] | None,
    ) -> "FrameTiming":
        """Takes the first five fields, and computes the others."""
        starts = np.sort(starts)
        if not (usable := bool((np.diff(starts) > 0).all() and not np.isnan(starts).any())):
            starts = np.arange(len(starts)) * last
        times = np.concatenate([[0], starts[1:].clip(min=0), [max(starts[-1], 0) + last]])
        delay = float(starts[0]) if starts[0] > 2 * (times[-1] - starts[0]) / len(starts) else 0
        ids = at_constant_rate(times, rate, count) if count and count <= limits.FRAMES else None
        if ids is None:
            ids = np.arange(len(starts))
        else:
            times, delay = np.arange(len(ids) + 1) / rate, 0
        fps = round(len(ids) / float(times[-1] - delay), 6)
        first, end = segment or (0, len(ids))
        if first >= len(ids):
            raise UserError(f"it has {len(ids)} frames, none in the segment {first, end}.")
        limits.check(len(ids[first:end]), limits.FRAMES, "it has {} frames")
        return cls(starts, last, rate, count, None, usable, delay, fps, ids, times).cut(segment)

    def cut(self, segment: tuple[int, int] | None) -> "FrameTiming":
        """Returns the timing of the frames `[first, end)`, numbered and timed from 0."""
        first, end = segment or (0, len(self.file_indices))
        ids, times = self.file_indices[first:end], self.times[first : end + 1] - self.times[first]
        times.flags.writeable = False
        return dataclasses.replace(self, segment=segment, file_indices=ids, times=times)

    def with_starts(self, starts: np.ndarray) -> "FrameTiming":
        return self.build(starts, self.last_duration, self.nominal_fps, self.count, self.segment)


def at_constant_rate(times: np.ndarray, rate: float, count: int) -> np.ndarray | None:
    """Returns the file's frame for each constant-rate number, or None if `count` does not fit.

    Args:
        times: the seconds at which each decoded frame appears, and then the end.
        rate: the stream's nominal frames a second.
        count: a record's `img_num`. Decoding order wins wherever it fits that as well.
    """
    decoded = len(times) - 1
    if count == decoded:
        return None
    # This follows FFmpeg's constant-rate sync. `repeats` counts extra copies of previous frames.
    copies, written, repeats = np.zeros(decoded, int), 0, [0, 0, 0]
    for frame, tick in enumerate((times[:-1] * rate).tolist()):
        behind = tick - written
        added = round(behind + 1) if behind + 1 > _MAX_DRIFT else int(behind + 1 >= -_MAX_DRIFT)
        repeats = [*repeats[1:], round(behind - 0.6) if behind > _MAX_DRIFT else 0]
        copies[frame - 1] += repeats[-1]
        copies[frame] += added - repeats[-1]
        written += added
    # How long the last frame is held depends on FFmpeg's version.
    ends = written + sorted(repeats)[1], round(times[-1] * rate)
    nearest = int(np.clip(count, min(ends), max(ends)))
    if abs(count - nearest) > FRAME_COUNT_TOLERANCE or abs(count - nearest) >= abs(count - decoded):
        return None
    return np.searchsorted(copies.cumsum(), np.arange(nearest), "right").clip(max=decoded - 1)
