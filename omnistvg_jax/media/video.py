"""Reads a video, a GIF or a folder of images as a stream of frames, as a player shows them."""

import array
import collections
import dataclasses
import logging
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from omnistvg_jax import limits, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import within
from omnistvg_jax.media import ffmpeg, images, numbering

T = TypeVar("T")
_log = logging.getLogger(__name__)
_DEFAULT_FPS = 25.0


def stamp(path: pathlib.Path) -> str:
    """Changes when the video is replaced. Whatever is kept from a video is kept under it."""
    return storage.stamp(images.files_of(path) if storage.exists(path) else [])


def is_plain(path: pathlib.Path) -> bool:
    """Tells whether version 1 of the stored formats, which corrected less, read a video rightly."""
    try:
        return Video(path).is_plain
    except UserError:
        return False


@dataclasses.dataclass(frozen=True)
class Facts:
    """What an annotation can be checked against."""

    size: tuple[int, int]  # As shown, width first.
    stored_size: tuple[int, int]  # Upright, but before pixels that are not square are stretched.
    num_frames: int
    bad_packets: int = 0

    def of_segment(self, segment: tuple[int, int] | None) -> "Facts":
        first, end = segment or (0, self.num_frames)
        return dataclasses.replace(self, num_frames=max(min(end, self.num_frames) - first, 0))


class Video:
    """Frames are counted from 0, in the order in which they are shown.

    `count` is a record's `img_num`. If it was counted at a constant rate, the frames are too.
    With a `segment`, the video is only those frames `[first, end)` of the file.
    """

    def __init__(
        self,
        path: pathlib.Path,
        image_fps: float = _DEFAULT_FPS,
        *,
        count: int | None = None,
        segment: tuple[int, int] | None = None,
    ) -> None:
        self.path, self._images, self._count, self._segment = path, [], count, segment
        self.is_plain, self._bad_packets = False, 0
        if not storage.exists(path):
            raise UserError(f"{path} is missing.")
        self.stamp = stamp(path)
        if path.is_dir():
            self._images, self._last = images.find_frames(path), 1 / image_fps
            self.width, self.height = self._stored_size = images.read(self._images[0]).size
            self._set_times(np.arange(len(self._images)) / image_fps)
        else:
            self._probe()
        with within(str(path)):
            limits.check(self.num_frames, limits.FRAMES, "it has {} frames")

    @property
    def num_frames(self) -> int:
        return len(self.times) - 1

    @property
    def duration(self) -> float:
        return float(self.times[-1])

    def facts(self, *, decode: bool = True) -> Facts:
        if decode:
            collections.deque(self.frames(range(len(self._images)), (1, 1)), 0)
        size = self.width, self.height
        return Facts(size, self._stored_size, self.num_frames, self._bad_packets)

    def frame_at(self, seconds: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self.times, seconds + 1e-6) - 1).clip(0, self.num_frames - 1)

    def settled(self, work: Callable[[], T]) -> T:
        """Does work that reads `frames`, and does it again if that corrected their count."""
        count, result = self._decoded, work()
        return result if count == self._decoded else work()

    def frames(
        self, frame_ids: Iterable[int], size: Sequence[int] | None = None
    ) -> Iterator[np.ndarray]:
        """Yields uint8 RGB for each of the rising `frame_ids`, stretched to `size` (H, W)."""
        if stamp(self.path) != self.stamp:
            raise UserError(f"{self.path} has been changed or removed since it was opened.")
        if self._shown is not None:
            frame_ids = map(self._shown.__getitem__, frame_ids)
        read = self._read_images if self._images else self._decode
        return read(iter(frame_ids), *(size or (self.height, self.width)))

    def _read_images(self, ids: Iterator[int], height: int, width: int) -> Iterator[np.ndarray]:
        for index in ids:
            image = images.read(self._images[index])
            if image.size != self._stored_size:
                raise UserError(f"{self._images[index]} is not the size of the first image.")
            yield np.asarray(image.resize((width, height)))

    def _decode(self, ids: Iterator[int], height: int, width: int) -> Iterator[np.ndarray]:
        exchanged, y, x = self._orientation
        wanted, times = next(ids, None), array.array("d")
        with ffmpeg.read(self.path) as reader:
            for frame in reader.frames():
                while len(times) == wanted:
                    if exchanged:
                        yield reader.rgb(frame, height, width).swapaxes(0, 1)[::y, ::x]
                    else:
                        yield reader.rgb(frame, width, height)[::y, ::x]
                    wanted = next(ids, None)
                if self._segment and wanted is None:
                    break
                times.append(np.nan if frame.time is None else frame.time - reader.origin)
            else:
                if len(times) != self._decoded:
                    self._set_times(np.array(times))
        if reader.bad_packets > self._bad_packets:
            self._bad_packets = count = reader.bad_packets
            _log.warning("%s: %d packets cannot be decoded, and are left out.", self.path, count)
        while wanted is not None:  # These frames do not exist, and `settled` will start again.
            yield np.zeros((height, width, 3), np.uint8)
            wanted = next(ids, None)

    def _probe(self) -> None:
        """Headers miss or misstate the frames. The packets are quick to read, and seldom wrong."""
        starts, reached, last = array.array("d"), 0.0, 0.0
        with ffmpeg.read(self.path) as reader:
            stream = reader.stream
            for packet in reader.packets():
                start, length = reader.seconds(packet)
                reached = max(reached, start + length)
                if packet.stream is stream and not packet.is_discard:
                    if packet.size:
                        starts.append(start)
                    last = length if packet.size else last + length
            usual = 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
            self._rate, self._last = float(stream.guessed_rate or 1 / usual), last or usual
            promised = (reader.container.duration or 0) / 1e6 - max(reader.origin, 0)
            if not (jumps := reader.jumps) and 0 < reached < 0.95 * promised - max(0.2, 2 * usual):
                raise UserError(
                    f"{self.path} is cut off: it ends after {reached:.1f} of {promised:.1f} s."
                )
        with ffmpeg.read(self.path) as reader:
            if not starts or (first := next(reader.frames(), None)) is None:
                raise UserError(f"{self.path} has no frame that can be decoded.")
            aspect = reader.stream.sample_aspect_ratio or 1
        self._orientation = exchanged, y, x = ffmpeg.orientation(first)
        stored, shown = (
            (first.width, first.height),
            (round(first.width * aspect) or 1, first.height),
        )
        self._stored_size = stored[::-1] if exchanged else stored
        self.width, self.height = shown[::-1] if exchanged else shown
        images.check_side(self.path, max(shown))
        self._set_times(np.array(starts))
        mirrored = (y * x < 0) != exchanged
        self.is_plain = not (mirrored or jumps or self._late or ffmpeg.is_hdr(first))

    def _set_times(self, starts: np.ndarray) -> None:
        """`times` are the seconds at which each frame appears, and then the end."""
        if not len(starts := np.sort(starts)):
            raise UserError(f"{self.path} has no frame that can be decoded.")
        if not (np.diff(starts) > 0).all() or np.isnan(starts).any():
            starts = np.arange(len(starts)) * self._last
        times = np.concatenate([[0], starts[1:].clip(min=0), [max(starts[-1], 0) + self._last]])
        # Sound may begin first. The wait for the picture is no part of its rate.
        self._late = (
            float(starts[0]) if starts[0] > 2 * (times[-1] - starts[0]) / len(starts) else 0
        )
        self._decoded, self._shown = len(starts), None
        if self._count and self._count <= limits.FRAMES and not self._images:
            self._shown = numbering.at_constant_rate(times, self._rate, self._count)
        if self._shown is not None:
            times, self._late = np.arange(len(self._shown) + 1) / self._rate, 0
        self.fps = round((len(times) - 1) / float(times[-1] - self._late), 6)
        if self._segment:
            first, end, count = *self._segment, len(times) - 1
            if first >= count:
                raise UserError(
                    f"{self.path} has {count} frames, none in the segment {first, end}."
                )
            self._shown = (np.arange(count) if self._shown is None else self._shown)[first:end]
            times = times[first : end + 1] - times[first]
        self.times = times


@dataclasses.dataclass(frozen=True)
class SampledVideo:
    frames: list[np.ndarray]  # Each [H, W, 3] uint8 RGB.
    frame_ids: np.ndarray  # [T]
    num_frames: int
    fps: float
    size: tuple[int, int]
    stored_size: tuple[int, int]
    bad_packets: int


def read_frames(
    path: pathlib.Path,
    choose: Callable[[int, float], np.ndarray],
    size: Sequence[int],
    segment: tuple[int, int] | None = None,
    count: int | None = None,
) -> SampledVideo:
    """Keeps the frames `choose(num_frames, fps)` of a video or its segment, stretched to (H, W)."""
    video = Video(path, count=count, segment=segment)

    def sample() -> SampledVideo:
        frame_ids = choose(video.num_frames, video.fps)
        frames = list(video.frames(frame_ids, size))
        return SampledVideo(frames, frame_ids, fps=video.fps, **vars(video.facts(decode=False)))

    return video.settled(sample)
