"""A video, a GIF or a folder of images, whose frames are read as a player shows them."""

import array
import dataclasses
import functools
import logging
import pathlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import limits, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.media import ffmpeg, images
from omnistvg_jax.media.numbering import FrameTiming

_log = logging.getLogger(__name__)
_DEFAULT_FPS = 25.0


def video_fingerprint(path: pathlib.Path) -> str:
    """Returns a quick hash that changes when the video does. Caches use it as their key."""
    return storage.fingerprint_files(images.files_of(path) if storage.exists(path) else [])


def matches_v1_decoding(path: pathlib.Path) -> bool:
    """Returns whether data of format version 1, whose decoder corrected less, is still right."""
    try:
        return Video.open(path).matches_v1_decoding
    except UserError:
        return False


@dataclasses.dataclass(frozen=True)
class VideoMetadata:
    """The properties of a video that its annotation is checked against."""

    size: tuple[int, int]  # As shown, width first.
    stored_size: tuple[int, int]  # After rotation, but before non-square pixels are stretched.
    num_frames: int
    bad_packets: int = 0

    def of_segment(self, segment: tuple[int, int] | None) -> "VideoMetadata":
        first, end = segment or (0, self.num_frames)
        return dataclasses.replace(self, num_frames=max(min(end, self.num_frames) - first, 0))


@dataclasses.dataclass(frozen=True, eq=False)
class Video:
    """An immutable description of a video. Frames count from 0, in presentation order."""

    path: pathlib.Path
    fingerprint: str
    width: int
    height: int
    stored_size: tuple[int, int]
    timing: FrameTiming
    images: Sequence[pathlib.Path] = ()  # The frames' files, if `path` is a folder.
    orientation: tuple[bool, int, int] = (False, 1, 1)  # See `ffmpeg.orientation`.
    matches_v1_decoding: bool = False
    is_indexed: bool = False
    bad_packets: int = 0
    whole: "Video | None" = None  # The video from which `part` made it.

    @classmethod
    def open(
        cls,
        path: pathlib.Path,
        image_fps: float = _DEFAULT_FPS,
        *,
        count: int | None = None,
        segment: tuple[int, int] | None = None,
    ) -> "Video":
        """Opens a file or a folder of images. A `segment` keeps only the frames `[first, end)`.

        `count` is a record's `img_num`, which selects how frames are numbered (`numbering.py`).
        """
        limits.check_rate("image_fps", image_fps)
        if not storage.exists(path):
            raise UserError(f"{path} is missing.")
        if not path.is_dir():
            return _probe(path, count, segment)
        size = images.read((files := images.find_frames(path))[0]).size
        with error_context(str(path)):
            starts = np.arange(len(files)) / image_fps
            timing = FrameTiming.build(starts, 1 / image_fps, 0, None, segment)
        return cls(path, video_fingerprint(path), *size, size, timing, files)

    @property
    def times(self) -> np.ndarray:
        """The seconds at which each frame appears, and then the end."""
        return self.timing.times

    @property
    def is_part(self) -> bool:
        return self.whole is not None

    @property
    def fps(self) -> float:
        return self.timing.fps

    @property
    def num_frames(self) -> int:
        return len(self.times) - 1

    @property
    def duration(self) -> float:
        return float(self.times[-1])

    @property
    def metadata(self) -> VideoMetadata:
        size = self.width, self.height
        return VideoMetadata(size, self.stored_size, self.num_frames, self.bad_packets)

    def frame_at(self, seconds: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self.times, seconds + 1e-6) - 1).clip(0, self.num_frames - 1)

    def frames_between(self, start: float | None, end: float | None) -> range:
        """Returns the frames that are shown at any time between those seconds."""
        start, end = start or 0.0, np.inf if end is None else end
        if not 0 <= start < self.duration:
            length = f"{self.path} lasts {self.duration:.2f} s"
            raise UserError(f"{length}, so nothing starts at {start:g} s.")
        if not start < end:
            raise UserError(f"The end, {end:g} s, must come after the start, {start:g} s.")
        first, last = self.frame_at(np.array([start, max(start, end - 1e-3)])).tolist()
        return range(first, last + 1)

    def part(self, frames: range) -> "Video":
        """Returns those frames as a video. Unlike a `segment`, it is never scanned from frame 0."""
        if len(frames) == self.num_frames:
            return self
        timing = self.timing.cut((frames.start, frames.stop))
        return dataclasses.replace(self, timing=timing, whole=self)

    def frames(
        self,
        frame_ids: Iterable[int],
        size: Sequence[int] | None = None,
        *,
        scan: bool = False,
        as_played: bool = False,
    ) -> Generator[np.ndarray, None, "Video"]:
        """Yields uint8 RGB for each of the increasing `frame_ids`, resized to `size` (H, W).

        It seeks to the key frame before the first, and replaces an undecodable frame with the
        previous one. With `scan` it decodes the whole file instead, and the generator returns the
        video with its true frame count, which `sampling.sample` checks.

        `as_played` is for output that people will watch: it deinterlaces, and reads untagged HD as
        BT.709. Models get FFmpeg's defaults, as their training data did.
        """
        if video_fingerprint(self.path) != self.fingerprint:
            raise UserError(f"{self.path} has been changed or removed since it was opened.")
        height, width = size or (self.height, self.width)
        ids = map(self.timing.file_indices.__getitem__, frame_ids)
        if not self.images:
            scan = scan and not self.is_part
            return (yield from self._decode(ids, height, width, scan, as_played))
        for index in ids:
            if (image := images.read(self.images[index])).size != self.stored_size:
                raise UserError(f"{self.images[index]} is not the size of the first image.")
            yield np.asarray(image.resize((width, height)))
        return self

    def _decode(
        self, ids: Iterator[int], height: int, width: int, scan: bool, as_played: bool
    ) -> Generator[np.ndarray, None, "Video"]:
        timing, wanted, times, previous = self.timing, next(ids, None), array.array("d"), None
        with ffmpeg.read(self.path) as reader:
            to_rgb = functools.partial(self._to_rgb, reader, height, width, as_played)
            seek = not scan and timing.has_timestamps and self.is_indexed
            frames = reader.frames_from(timing.starts[wanted or 0]) if seek else reader.frames()
            for frame in ffmpeg.deinterlaced(frames) if as_played else frames:
                times.append(reader.frame_time(frame))
                index = timing.starts.searchsorted(times[-1] + 1e-6) - 1 if seek else len(times) - 1
                while wanted is not None and wanted <= index:
                    yield to_rgb(frame if wanted == index or previous is None else previous)
                    wanted = next(ids, None)
                if wanted is None and (timing.segment or not scan):
                    break
                previous = frame
            else:
                if scan:
                    reader.check_intact()
                if scan and len(times) != len(timing.starts):
                    with error_context(str(self.path)):
                        timing = timing.with_starts(np.array(times))
            while wanted is not None:
                yield to_rgb(previous)
                wanted = next(ids, None)
        if (bad := reader.bad_packets) > self.bad_packets:
            _log.warning("%s: %d packets cannot be decoded, and are left out.", self.path, bad)
        return dataclasses.replace(self, timing=timing, bad_packets=bad)

    def _to_rgb(
        self, reader: ffmpeg.Reader, height: int, width: int, as_played: bool, frame: Any
    ) -> np.ndarray:
        transposed, y, x = self.orientation
        if transposed:
            return reader.rgb(frame, height, width, as_played).swapaxes(0, 1)[::y, ::x]
        return reader.rgb(frame, width, height, as_played)[::y, ::x]


def _probe(path: pathlib.Path, count: int | None, segment: tuple[int, int] | None) -> Video:
    """Opens a file by reading its packets' timestamps, since headers misstate the frame count."""
    fingerprint, starts, end, last = video_fingerprint(path), array.array("d"), 0.0, 0.0
    with ffmpeg.read(path) as reader:
        stream, indexed = reader.stream, reader.is_indexed
        for packet in reader.packets():
            start, length = reader.packet_time(packet)
            end = max(end, start + length)
            if packet.stream is stream and not packet.is_discard:
                if packet.size:
                    starts.append(start)
                    indexed &= packet.pts is not None
                last = length if packet.size else last + length
        frame_seconds = 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
        rate = float(stream.guessed_rate or 1 / frame_seconds)
        declared = (reader.container.duration or 0) / 1e6 - max(reader.start_time, 0)
        if not (jumps := reader.jumps) and 0 < end < 0.95 * declared - max(0.2, 2 * frame_seconds):
            raise UserError(f"{path} is cut off: it ends after {end:.1f} of {declared:.1f} s.")
    with ffmpeg.read(path) as reader:
        if not starts or (first := next(reader.frames(), None)) is None:
            reader.check_intact()
            raise UserError(f"{path} has no frame that can be decoded.")
        aspect = reader.stream.sample_aspect_ratio or 1
    orientation = transposed, y, x = ffmpeg.orientation(first)
    stored, shown = (first.width, first.height), (round(first.width * aspect) or 1, first.height)
    if transposed:
        stored, shown = stored[::-1], shown[::-1]
    images.check_side(path, max(shown))
    with error_context(str(path)):
        timing = FrameTiming.build(np.array(starts), last or frame_seconds, rate, count, segment)
    # Version 1 misread mirrored, joined, delayed and HDR videos.
    as_v1 = not ((y * x < 0) != transposed or jumps or timing.delay or ffmpeg.is_hdr(first))
    return Video(path, fingerprint, *shown, stored, timing, (), orientation, as_v1, indexed)
