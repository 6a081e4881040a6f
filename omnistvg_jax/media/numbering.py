"""When a video's frames are shown, and the two ways to number them.

The first is decoding order. The second is that of `ffmpeg -f rawvideo`, by which BOSTVG's authors
read their videos. It repeats and drops frames to keep a constant rate, so the two differ if the
rate varies or the picture starts late.
"""

import dataclasses

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError

FRAME_COUNT_TOLERANCE = 2  # By which two programs' counts of one video may differ.
_DRIFT = 1.1  # Frames by which FFmpeg lets its output run ahead or behind.


@dataclasses.dataclass(frozen=True, eq=False)
class FrameTiming:
    starts: np.ndarray  # The seconds at which each of the file's frames appears.
    last: float  # For how long the last one stays.
    rate: float
    count: int | None
    segment: tuple[int, int] | None
    is_stamped: bool  # Whether the `starts` are the file's own, and so identify its frames.
    late: float  # The wait for the picture, if sound begins first. It is no part of the rate.
    fps: float
    stored: np.ndarray  # The file's frame that each number shows.
    times: np.ndarray  # The seconds at which each number appears, and then the end.

    @classmethod
    def of(
        cls,
        starts: np.ndarray,
        last: float,
        rate: float,
        count: int | None,
        segment: tuple[int, int] | None,
    ) -> "FrameTiming":
        starts = np.sort(starts)
        if not (stamped := bool((np.diff(starts) > 0).all() and not np.isnan(starts).any())):
            starts = np.arange(len(starts)) * last
        times = np.concatenate([[0], starts[1:].clip(min=0), [max(starts[-1], 0) + last]])
        late = float(starts[0]) if starts[0] > 2 * (times[-1] - starts[0]) / len(starts) else 0
        stored = at_constant_rate(times, rate, count) if count and count <= limits.FRAMES else None
        if stored is None:
            stored = np.arange(len(starts))
        else:
            times, late = np.arange(len(stored) + 1) / rate, 0
        fps = round(len(stored) / float(times[-1] - late), 6)
        first, end = segment or (0, len(stored))
        if first >= len(stored):
            raise UserError(f"it has {len(stored)} frames, none in the segment {first, end}.")
        stored, times = stored[first:end], times[first : end + 1] - times[first]
        limits.check(len(stored), limits.FRAMES, "it has {} frames")
        times.flags.writeable = False
        return cls(starts, last, rate, count, segment, stamped, late, fps, stored, times)

    def part(self, frames: range) -> "FrameTiming":
        first, end = frames.start, frames.stop
        stored, times = self.stored[first:end], self.times[first : end + 1] - self.times[first]
        return dataclasses.replace(self, segment=(first, end), stored=stored, times=times)

    def restarted(self, starts: np.ndarray) -> "FrameTiming":
        return FrameTiming.of(starts, self.last, self.rate, self.count, self.segment)


def at_constant_rate(times: np.ndarray, rate: float, count: int) -> np.ndarray | None:
    """Returns the decoded frame that each number shows, if `count` was counted that way.

    Args:
        times: the seconds at which each decoded frame appears, and then the end.
        rate: the stream's nominal frames a second.
        count: a record's `img_num`. Decoding order wins wherever it fits that as well.
    """
    decoded = len(times) - 1
    if count == decoded:
        return None
    copies, put_out, held = np.zeros(decoded, int), 0, [0, 0, 0]
    for frame, tick in enumerate((times[:-1] * rate).tolist()):
        behind = tick - put_out
        added = round(behind + 1) if behind + 1 > _DRIFT else int(behind + 1 >= -_DRIFT)
        held = [*held[1:], round(behind - 0.6) if behind > _DRIFT else 0]
        copies[frame - 1] += held[-1]
        copies[frame] += added - held[-1]
        put_out += added
    # How long the last frame is held depends on FFmpeg's version.
    ends = put_out + sorted(held)[1], round(times[-1] * rate)
    nearest = int(np.clip(count, min(ends), max(ends)))
    if abs(count - nearest) > FRAME_COUNT_TOLERANCE or abs(count - nearest) >= abs(count - decoded):
        return None
    return np.searchsorted(copies.cumsum(), np.arange(nearest), "right").clip(max=decoded - 1)
