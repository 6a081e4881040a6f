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
    """Changes when the video is replaced. Whatever is kept from a video is kept under it."""
    return storage.fingerprint_files(images.files_of(path) if storage.exists(path) else [])


def matches_v1_decoding(path: pathlib.Path) -> bool:
    """Tells whether version 1 of the stored formats, which corrected less, read a video rightly."""
    try:
        return Video.open(path).matches_v1_decoding
    except UserError:
        return False


@dataclasses.dataclass(frozen=True)
class VideoMetadata:
    """What an annotation can be checked against."""

    size: tuple[int, int]  # As shown, width first.
    stored_size: tuple[int, int]  # Upright, but before pixels that are not square are stretched.
    num_frames: int
    bad_packets: int = 0

    def of_segment(self, segment: tuple[int, int] | None) -> "VideoMetadata":
        first, end = segment or (0, self.num_frames)
        return dataclasses.replace(self, num_frames=max(min(end, self.num_frames) - first, 0))


@dataclasses.dataclass(frozen=True, eq=False)
class Video:
    """A description that never changes. Frames count from 0, in the order they are shown."""

    path: pathlib.Path
    fingerprint: str
    width: int
    height: int
    stored_size: tuple[int, int]
    clock: FrameTiming
    images: Sequence[pathlib.Path] = ()
    orientation: tuple[bool, int, int] = (False, 1, 1)
    matches_v1_decoding: bool = False
    is_indexed: bool = False
    bad_packets: int = 0
    is_part: bool = False

    @classmethod
    def open(
        cls,
        path: pathlib.Path,
        image_fps: float = _DEFAULT_FPS,
        *,
        count: int | None = None,
        segment: tuple[int, int] | None = None,
    ) -> "Video":
        """`count` is a record's `img_num`. If that was at a constant rate, the frames are too.

        With a `segment`, the video is only those frames `[first, end)` of the file.
        """
        limits.check_rate("image_fps", image_fps)
        if not storage.exists(path):
            raise UserError(f"{path} is missing.")
        if not path.is_dir():
            return _probe(path, count, segment)
        size = images.read((files := images.find_frames(path))[0]).size
        with error_context(str(path)):
            clock = FrameTiming.of(
                np.arange(len(files)) / image_fps, 1 / image_fps, 0, None, segment
            )
        return cls(path, video_fingerprint(path), *size, size, clock, files)

    @property
    def times(self) -> np.ndarray:
        """The seconds at which each frame appears, and then the end."""
        return self.clock.times

    @property
    def fps(self) -> float:
        return self.clock.fps

    @property
    def num_frames(self) -> int:
        return len(self.times) - 1

    @property
    def duration(self) -> float:
        return float(self.times[-1])

    @property
    def metadata(self) -> VideoMetadata:
        return VideoMetadata(
            (self.width, self.height), self.stored_size, self.num_frames, self.bad_packets
        )

    def frame_at(self, seconds: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self.times, seconds + 1e-6) - 1).clip(0, self.num_frames - 1)

    def frames_between(self, start: float | None, end: float | None) -> range:
        """Returns the frames that are shown at any time between those seconds."""
        start, end = start or 0.0, np.inf if end is None else end
        if not 0 <= start < self.duration:
            raise UserError(
                f"{self.path} lasts {self.duration:.2f} s, so nothing starts at {start:g} s."
            )
        if not start < end:
            raise UserError(f"The end, {end:g} s, must come after the start, {start:g} s.")
        first, last = self.frame_at(np.array([start, max(start, end - 1e-3)])).tolist()
        return range(first, last + 1)

    def part(self, frames: range) -> "Video":
        """Returns those frames as a video. Unlike a segment, it is read without all before it."""
        if len(frames) == self.num_frames:
            return self
        return dataclasses.replace(self, clock=self.clock.part(frames), is_part=True)

    def frames(
        self,
        frame_ids: Iterable[int],
        size: Sequence[int] | None = None,
        *,
        scan: bool = False,
        as_played: bool = False,
    ) -> Generator[np.ndarray, None, "Video"]:
        """Yields uint8 RGB for each of the rising `frame_ids`, stretched to `size` (H, W).

        It starts at the key frame before the first, and holds the picture over a frame that cannot
        be decoded. With `scan`, it decodes the file from its start, and returns the video as that
        shows it to be; `sampling.sample` acts on any difference.

        `as_played` is for a new video that people will watch: it removes interlacing, and reads HD
        with no colour tag as BT.709. Models see FFmpeg's defaults, as their training data did.
        """
        if video_fingerprint(self.path) != self.fingerprint:
            raise UserError(f"{self.path} has been changed or removed since it was opened.")
        height, width = size or (self.height, self.width)
        ids = map(self.clock.stored.__getitem__, frame_ids)
        if not self.images:
            return (
                yield from self._decode(ids, height, width, scan and not self.is_part, as_played)
            )
        for index in ids:
            if (image := images.read(self.images[index])).size != self.stored_size:
                raise UserError(f"{self.images[index]} is not the size of the first image.")
            yield np.asarray(image.resize((width, height)))
        return self

    def _decode(
        self, ids: Iterator[int], height: int, width: int, scan: bool, as_played: bool
    ) -> Generator[np.ndarray, None, "Video"]:
        clock, wanted, times, held = self.clock, next(ids, None), array.array("d"), None
        with ffmpeg.read(self.path) as reader:
            picture = functools.partial(self._picture, reader, height, width, as_played)
            seek = not scan and clock.is_stamped and self.is_indexed
            frames = reader.frames_from(clock.starts[wanted or 0]) if seek else reader.frames()
            for frame in reader.deinterlaced(frames) if as_played else frames:
                times.append(reader.shown(frame))
                number = clock.starts.searchsorted(times[-1] + 1e-6) - 1 if seek else len(times) - 1
                while wanted is not None and wanted <= number:
                    yield picture(frame if wanted == number or held is None else held)
                    wanted = next(ids, None)
                if wanted is None and (clock.segment or not scan):
                    break
                held = frame
            else:
                if scan:
                    reader.check_whole()
                if scan and len(times) != len(clock.starts):
                    with error_context(str(self.path)):
                        clock = clock.restarted(np.array(times))
            while wanted is not None:
                yield picture(held)
                wanted = next(ids, None)
        if (bad := reader.bad_packets) > self.bad_packets:
            _log.warning("%s: %d packets cannot be decoded, and are left out.", self.path, bad)
        return dataclasses.replace(self, clock=clock, bad_packets=bad)

    def _picture(
        self, reader: ffmpeg.Reader, height: int, width: int, as_played: bool, frame: Any
    ) -> np.ndarray:
        exchanged, y, x = self.orientation
        if exchanged:
            return reader.rgb(frame, height, width, as_played).swapaxes(0, 1)[::y, ::x]
        return reader.rgb(frame, width, height, as_played)[::y, ::x]


def _probe(path: pathlib.Path, count: int | None, segment: tuple[int, int] | None) -> Video:
    """Headers miss or misstate the frames. The packets are quick to read, and seldom wrong."""
    source, starts, reached, last = video_fingerprint(path), array.array("d"), 0.0, 0.0
    with ffmpeg.read(path) as reader:
        stream, indexed = reader.stream, reader.is_indexed
        for packet in reader.packets():
            start, length = reader.seconds(packet)
            reached = max(reached, start + length)
            if packet.stream is stream and not packet.is_discard:
                if packet.size:
                    starts.append(start)
                    indexed &= packet.pts is not None
                last = length if packet.size else last + length
        usual = 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
        rate = float(stream.guessed_rate or 1 / usual)
        promised = (reader.container.duration or 0) / 1e6 - max(reader.origin, 0)
        if not (jumps := reader.jumps) and 0 < reached < 0.95 * promised - max(0.2, 2 * usual):
            raise UserError(f"{path} is cut off: it ends after {reached:.1f} of {promised:.1f} s.")
    with ffmpeg.read(path) as reader:
        if not starts or (first := next(reader.frames(), None)) is None:
            reader.check_whole()
            raise UserError(f"{path} has no frame that can be decoded.")
        aspect = reader.stream.sample_aspect_ratio or 1
    orientation = exchanged, y, x = ffmpeg.orientation(first)
    stored, shown = (first.width, first.height), (round(first.width * aspect) or 1, first.height)
    if exchanged:
        stored, shown = stored[::-1], shown[::-1]
    images.check_side(path, max(shown))
    with error_context(str(path)):
        clock = FrameTiming.of(np.array(starts), last or usual, rate, count, segment)
    plain = not ((y * x < 0) != exchanged or jumps or clock.late or ffmpeg.is_hdr(first))
    return Video(path, source, *shown, stored, clock, (), orientation, plain, indexed)
