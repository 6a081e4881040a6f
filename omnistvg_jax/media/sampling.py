"""Which frames of a video are looked at, and the one way in which they are read."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import progress
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.media import jpeg
from omnistvg_jax.media.video import Video


@dataclasses.dataclass(frozen=True)
class SampledFrames:
    video: Video  # As decoding has shown it to be.
    frame_ids: np.ndarray
    samples: DiskBackedList[Any]  # What was kept of each of those frames.


def sample(
    video: Video,
    choose: Callable[[Video], np.ndarray],
    keep: Callable[[Iterator[np.ndarray]], Iterable[Any]] = iter,
    size: Sequence[int] | None = None,
    label: str = "",
) -> SampledFrames:
    """Keeps `keep(frames)` of the chosen frames. If the packets had misled, it chooses again.

    With a `label` it shows a bar.
    """
    frame_ids, seen = choose(video), video

    def frames() -> Iterator[np.ndarray]:
        nonlocal seen
        seen = yield from video.frames(frame_ids, size, scan=True)

    total = len(frame_ids)
    counted = (
        progress.bar(frames(), label, total=total, leave=False, unit="frame")
        if label
        else progress.without_bar(frames(), "Reading", total)
    )
    samples = DiskBackedList(keep(iter(counted)))
    if seen.clock is not video.clock and len(frame_ids):
        return sample(seen, choose, keep, size, label)
    return SampledFrames(seen, frame_ids, samples)


def verify_by_decoding(video: Video) -> Video:
    """Decodes every frame, and returns the video as that shows it to be."""
    return sample(video, lambda _: np.arange(len(video.images)), size=(1, 1)).video


def uniform_sampler(rate: float, most: int) -> Callable[[Video], np.ndarray]:
    """Chooses about `rate` frames a second, evenly spaced from the first frame to the last."""

    def choose(video: Video) -> np.ndarray:
        last = video.num_frames - 1
        count = min(max(round(last / video.fps * rate) + 1, 2), most, video.num_frames)
        return np.linspace(0, last, count).round().astype(np.int32)

    return choose


def clip_center_frames(video: Video, count: int, seconds: float) -> np.ndarray:
    """Returns the frame in the middle of each of the first `count` clips of that length."""
    return video.frame_at((np.arange(count) + 0.5) * seconds)


def frames_at_rate(video: Video, fps: float) -> np.ndarray:
    """Returns the middle frames of equal clips, about `fps` to a second, that fill the video."""
    count = int(np.clip(round(video.duration * fps), 1, 100 * video.num_frames))
    return np.unique(clip_center_frames(video, count, video.duration / count))


def sample_jpegs(video: Video, *, rate: float, most: int, size: Sequence[int]) -> SampledFrames:
    """Samples a video as prepared data holds it."""
    return sample(video, uniform_sampler(rate, most), lambda frames: map(jpeg.encode, frames), size)
