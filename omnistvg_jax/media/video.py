"""Reads a video, a GIF or a folder of images as a stream of frames, as a player shows them."""

import array
import collections
import contextlib
import dataclasses
import itertools
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from omnistvg_jax import limits, optional
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import within
from omnistvg_jax.media import numbering

T = TypeVar("T")
_IMAGES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_VIDEOS = {".3gp", ".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
_VIDEOS |= {".ogv", ".ts", ".webm", ".wmv"}
_DEFAULT_FPS = 25.0


def _listed(folder: pathlib.Path, suffixes: set[str]) -> list[pathlib.Path]:
    """Leaves out hidden files, and puts "2" before "10"."""
    paths = [p for p in folder.iterdir() if p.suffix.lower() in suffixes and p.name[0] != "."]
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name.lower()))


def find_videos(folder: pathlib.Path) -> list[pathlib.Path]:
    if not folder.is_dir() or not (paths := _listed(folder, _VIDEOS)):
        raise UserError(f"{folder} is not a folder with videos ({' '.join(sorted(_VIDEOS))}).")
    return paths


@dataclasses.dataclass(frozen=True)
class Facts:
    """What an annotation can be checked against."""

    size: tuple[int, int]  # As shown, width first.
    stored_size: tuple[int, int]  # Upright, but before pixels that are not square are stretched.
    num_frames: int

    def of_segment(self, segment: tuple[int, int] | None) -> "Facts":
        first, end = segment or (0, self.num_frames)
        return dataclasses.replace(self, num_frames=max(min(end, self.num_frames) - first, 0))


class Video:
    """Frames are counted from 0, in the order in which they are shown.

    `count` is a record's `img_num`. If it was counted at a constant rate, the frames are too.
    """

    def __init__(
        self, path: pathlib.Path, image_fps: float = _DEFAULT_FPS, *, count: int | None = None
    ) -> None:
        self.path, self._images, self._count = path, [], count
        if not path.exists():
            raise UserError(f"{path} is missing.")
        if path.is_dir():
            self._images = _listed(path, _IMAGES)
            if not self._images:
                raise UserError(f"{path} is a folder with no images.")
            self.width, self.height = self._stored_size = _read_image(self._images[0]).size
            self._set_times(np.arange(len(self._images)) / image_fps, 1 / image_fps)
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

    @property
    def fps(self) -> float:
        return round(self.num_frames / self.duration, 6)

    def facts(self, *, decode: bool = True) -> Facts:
        if decode:
            collections.deque(self.frames(range(len(self._images)), (1, 1)), 0)
        return Facts((self.width, self.height), self._stored_size, self.num_frames)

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
        height, width = size or (self.height, self.width)
        if self._images:
            for index in frame_ids:
                image = _read_image(self._images[index])
                if image.size != self._stored_size:
                    raise UserError(f"{self._images[index]} is not the size of the first image.")
                yield np.asarray(image.resize((width, height)))
            return
        if self._turns % 2:
            height, width = width, height
        if self._shown is not None:
            frame_ids = map(self._shown.__getitem__, frame_ids)
        remaining, times = iter(frame_ids), array.array("d")
        wanted = next(remaining, None)
        with _open(self.path) as (container, stream):
            for frame in container.decode(stream):
                while len(times) == wanted:
                    rgb = frame.reformat(width, height, "rgb24", interpolation="AREA")
                    yield np.rot90(rgb.to_ndarray(), self._turns)
                    wanted = next(remaining, None)
                times.append(np.nan if frame.time is None else frame.time - self._origin)
        if len(times) != self._decoded:
            self._set_times(np.array(times), 1 / self.fps)
        while wanted is not None:  # These frames do not exist, and `settled` will start again.
            yield np.rot90(np.zeros((height, width, 3), np.uint8), self._turns)
            wanted = next(remaining, None)

    def _probe(self) -> None:
        """Headers miss or misstate the frames. The packets are quick to read, and seldom wrong."""
        starts, reached, last = array.array("d"), 0.0, 0.0
        with _open(self.path) as (container, stream):
            self._origin = (container.start_time or 0) / 1e6
            for packet in container.demux():
                stamp = packet.dts if packet.pts is None else packet.pts
                unit = float(packet.time_base or 0)
                start = np.nan if stamp is None else stamp * unit - self._origin
                reached = max(reached, start + (packet.duration or 0) * unit)
                if packet.stream is stream and packet.size and not packet.is_discard:
                    starts.append(start)
                    last = (packet.duration or 0) * unit
            usual = 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
            self._rate = float(stream.guessed_rate or 1 / usual)
            promised = (container.duration or 0) / 1e6 - max(self._origin, 0)
            if reached and reached < 0.95 * promised - max(0.2, 2 * usual):
                raise UserError(
                    f"{self.path} is cut off: it ends after {reached:.1f} of {promised:.1f} s."
                )
        with _open(self.path) as (container, stream):
            if not starts or (first := next(container.decode(stream), None)) is None:
                raise UserError(f"{self.path} has no frame that can be decoded.")
            self._turns, aspect = round(first.rotation / 90), stream.sample_aspect_ratio or 1
        stored = first.width, first.height
        self._stored_size = stored[::-1] if self._turns % 2 else stored
        shown = max(round(first.width * aspect), 1), first.height
        self.width, self.height = shown[::-1] if self._turns % 2 else shown
        _check_side(self.path, max(shown))
        self._set_times(np.array(starts), last or usual)

    def _set_times(self, starts: np.ndarray, last: float) -> None:
        """`times` are the seconds at which each frame appears, and then the end."""
        starts = np.sort(starts)
        if not (np.diff(starts) > 0).all() or np.isnan(starts).any():
            starts = np.arange(len(starts)) * last
        self.times = np.concatenate([[0], starts[1:].clip(min=0), [max(starts[-1], 0) + last]])
        self._decoded, self._shown = len(starts), None
        if self._count and self._count <= limits.FRAMES and not self._images:
            self._shown = numbering.at_constant_rate(self.times, self._rate, self._count)
        if self._shown is not None:
            self.times = np.arange(len(self._shown) + 1) / self._rate


def _check_side(path: pathlib.Path, pixels: int) -> None:
    with within(str(path)):
        limits.check(pixels, limits.SIDE_PIXELS, "a side has {} pixels")


def _read_image(path: pathlib.Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            _check_side(path, max(image.size))
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from error


@contextlib.contextmanager
def _open(path: pathlib.Path) -> Iterator[tuple[Any, Any]]:
    av = optional.require("av", "Reading video")
    # Before version 19, PyAV fails on tags that are not UTF-8 unless it is given this.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # An absolute path cannot be taken for one of FFmpeg's protocols, such as "http:".
        with av.open(str(path.absolute()), **lenient) as container:
            stream = container.streams.best("video")
            cover = stream is not None and stream.disposition & av.stream.Disposition.attached_pic
            if stream is None or cover or container.format.name == "tty":  # That one shows text.
                raise UserError(f"{path} has no video stream.")
            codec = stream.codec_context
            if codec is None:
                raise UserError(f"{path} has a video codec that FFmpeg cannot decode.")
            _check_side(path, max(codec.width, codec.height))
            yield container, stream
    except av.FFmpegError as error:
        cause = error.strerror if path.stat().st_size else "it is empty"
        raise UserError(f"{path} cannot be read: {cause}.") from error


@dataclasses.dataclass(frozen=True)
class SampledVideo:
    frames: list[np.ndarray]  # Each [H, W, 3] uint8 RGB.
    frame_ids: np.ndarray  # [T]
    num_frames: int
    fps: float
    size: tuple[int, int]
    stored_size: tuple[int, int]


def read_frames(
    path: pathlib.Path,
    choose: Callable[[int, float], np.ndarray],
    size: Sequence[int],
    segment: tuple[int, int] | None = None,
    count: int | None = None,
) -> SampledVideo:
    """Keeps the frames `choose(num_frames, fps)` of a video or its segment, stretched to (H, W)."""
    video = Video(path, count=count)

    def sample() -> SampledVideo:
        facts = video.facts(decode=False).of_segment(segment)
        if not facts.num_frames:
            raise UserError(f"{path} has {video.num_frames} frames, none in the segment {segment}.")
        frame_ids = choose(facts.num_frames, video.fps)
        frames = video.frames(frame_ids + (segment[0] if segment else 0), size)
        kept = list(itertools.islice(frames, len(frame_ids) if segment else None))
        return SampledVideo(
            kept, frame_ids, facts.num_frames, video.fps, facts.size, facts.stored_size
        )

    return video.settled(sample)
