"""Chooses the frames of a video that a model sees, and decodes them."""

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
    video: Video  # With the frame count that decoding found.
    frame_ids: np.ndarray
    per_frame: DiskBackedList[Any]  # What `keep` returned for each of those frames.


def sample(
    video: Video,
    choose: Callable[[Video], np.ndarray],
    keep: Callable[[Iterator[np.ndarray]], Iterable[Any]] = iter,
    size: Sequence[int] | None = None,
    label: str = "",
) -> SampledFrames:
    """Decodes the frames that `choose` returns, at `size` (H, W), and stores `keep(frames)`.

    If decoding finds another number of frames than the packets implied, it samples again.
    With a `label`, it shows a progress bar.
    """
    frame_ids, decoded = choose(video), video

    def frames() -> Iterator[np.ndarray]:
        nonlocal decoded
        decoded = yield from video.frames(frame_ids, size, scan=True)

    if label:
        stream = progress.bar(frames(), label, total=len(frame_ids), leave=False, unit="frame")
    else:
        stream = progress.without_bar(frames(), "Reading", len(frame_ids))
    per_frame = DiskBackedList(keep(iter(stream)))
    if decoded.timing is not video.timing and len(frame_ids):
        return sample(decoded, choose, keep, size, label)
    return SampledFrames(decoded, frame_ids, per_frame)


def verify_by_decoding(video: Video) -> Video:
    """Decodes every frame, and returns the video with its true counts of frames and bad packets."""
    return sample(video, lambda _: np.arange(len(video.images)), size=(1, 1)).video


def uniform_sampler(rate: float, most: int) -> Callable[[Video], np.ndarray]:
    """Returns a function that picks about `rate` evenly spaced frames a second, up to `most`."""

    def choose(video: Video) -> np.ndarray:
        last = video.num_frames - 1
        count = min(max(round(last / video.fps * rate) + 1, 2), most, video.num_frames)
        return np.linspace(0, last, count).round().astype(np.int32)

    return choose


def clip_center_frames(video: Video, count: int, seconds: float) -> np.ndarray:
    """Returns the frame in the middle of each of the first `count` clips of that length."""
    return video.frame_at((np.arange(count) + 0.5) * seconds)


def frames_at_rate(video: Video, fps: float) -> np.ndarray:
    """Divides the video into equal clips, about `fps` a second, and returns their middle frames."""
    count = int(np.clip(round(video.duration * fps), 1, 100 * video.num_frames))
    return np.unique(clip_center_frames(video, count, video.duration / count))


def shared_frames_at_rate(video: Video, fps: float) -> np.ndarray:
    """Gives a part of a video those frames of the whole that it holds, whose features they share.

    A part that holds none of them gets frames of its own.
    """
    if video.whole and video.timing.segment:
        first, end = video.timing.segment
        frames = frames_at_rate(video.whole, fps)
        if len(inside := frames[(first <= frames) & (frames < end)]):
            return inside - first
    return frames_at_rate(video, fps)


def sample_jpegs(video: Video, *, rate: float, most: int, size: Sequence[int]) -> SampledFrames:
    """Samples frames uniformly and encodes them as JPEG, which is how prepared data holds them."""
    return sample(video, uniform_sampler(rate, most), lambda frames: map(jpeg.encode, frames), size)
