"""One pass over a file's video stream, through PyAV, treating it as a player does."""

import collections
import contextlib
import errno
import itertools
import math
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core import optional
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import filters
from omnistvg_jax.media.images import check_side

_SOUND_LEAD = 1  # Seconds. A decoder needs some packets before the first that is wanted.
_MOST_WAITING = 256  # Frames of sound.
_BYTES_A_PIXEL = 8  # What a few frames take.
_HD = 1280, 577  # From this width or height, players take an untagged video for BT.709.
_LONGEST_JUMP = 10  # Seconds, as FFmpeg's -dts_delta_threshold.
_MOST_BAD_SHARE, _MOST_BAD = 0.1, 2  # Of the packets; the larger counts.
# Codes of ITU-T H.273.
_BT709, _UNSPECIFIED, _BT2020, _SRGB, _HDR_TRANSFERS = 1, 2, 9, 13, (16, 18)
_CONVERTIBLE_MATRICES, _RESERVED, _YCGCO = (0, 1, 2, 4, 5, 6, 7, 9), 3, 8
_FULL_RANGE = 2


class Reader:
    def __init__(self, path: pathlib.Path, container: Any, stream: Any) -> None:
        self._av = optional.require("av", "Reading video")
        self._path, self.container, self.stream = path, container, stream
        self._scaler = self._av.video.reformatter.VideoReformatter()  # HDR's tables take seconds.
        self.origin: float = (container.start_time or 0) / 1e6
        self._shifts = [0]  # In the picture's ticks, how far its clock is moved in each recording.
        self.bad_packets, self.jumps, self._count, self._torn = 0, 0, 0, False

    @property
    def clock_may_jump(self) -> bool:
        """True of formats whose files can be joined end to end, and which state no length."""
        return bool(self.container.format.flags & self._av.format.Flags.ts_discont.value)

    @property
    def is_indexed(self) -> bool:
        """True of formats that list their key frames."""
        return self.container.format.name.startswith(("mov,", "matroska,"))

    def seconds(self, packet: Any) -> tuple[float, float]:
        """Returns when a packet is shown, NaN if it does not say, and for how long."""
        stamp, unit = packet.dts if packet.pts is None else packet.pts, float(packet.time_base or 0)
        start = math.nan if stamp is None else stamp * unit - self.origin
        return start, (packet.duration or 0) * unit

    def packets(self) -> Iterator[Any]:
        """Yields the packets of every stream. The picture's clock runs on where it would jump."""
        may_jump, shift, previous, step, shown = self.clock_may_jump, 0, None, 1, 0
        for packet in self.container.demux():
            if may_jump and packet.stream is self.stream and None not in (packet.dts, packet.pts):
                if previous is not None:
                    if 0 <= packet.dts - previous <= step + _LONGEST_JUMP / packet.time_base:
                        step = packet.dts - previous or step
                    else:
                        shift, self.jumps = shown - packet.pts, self.jumps + 1
                        self._shifts.append(shift)
                previous, step = packet.dts, packet.duration or step
                shown = max(shown, packet.pts + shift + step)
                packet.dts, packet.pts = packet.dts + shift, packet.pts + shift
            yield packet

    def frames(self) -> Iterator[Any]:
        """Passes over the packets that cannot be decoded, and counts them in `bad_packets`."""
        for packet in self.packets():
            if packet.stream is self.stream and packet.size:  # An empty one repeats a frame.
                self._count, self._torn = self._count + 1, False
                try:
                    yield from packet.decode()
                except self._av.FFmpegError as error:
                    _raise_if_passing(error, self._path, self.stream)
                    self.bad_packets, self._torn = self.bad_packets + 1, packet.is_corrupt
        for frame in self.stream.decode(None):
            frame.time_base = self.stream.time_base
            yield frame

    def frames_from(self, seconds: float) -> Iterator[Any]:
        """Starts at the key frame before that time or, if the file's index fails, at the first."""
        for early in (0, 1):  # An open group of pictures needs the key frame before its own.
            with contextlib.suppress(self._av.FFmpegError, StopIteration):
                tick = round((seconds - early + self.origin) / self.stream.time_base)
                self.container.seek(tick, stream=self.stream)
                if self.shown(first := next(frames := self.frames())) <= seconds + 1e-6:
                    yield from itertools.chain([first], frames)
                    return
        with read(self._path) as again:
            yield from again.frames()

    def sound_from(self, seconds: float) -> Iterator[tuple[float, Any]]:
        """Yields the frames of the picture's own sound with their times, from some time before."""
        if (sound := self.container.streams.best("audio", self.stream)) is None:
            return
        if sound.codec_context is None:
            raise UserError(f"{self._path} has sound that FFmpeg cannot decode.")
        if self.is_indexed and (early := seconds - _SOUND_LEAD) > 0:
            with contextlib.suppress(self._av.FFmpegError):
                tick = round((early + self.origin) / self.stream.time_base)
                self.container.seek(tick, stream=self.stream)
        waiting: collections.deque[Any] = collections.deque(maxlen=_MOST_WAITING)
        reached, picture = -math.inf, 0.0
        for packet in self.packets():
            if packet.stream is self.stream and not math.isnan(shown := self.seconds(packet)[0]):
                picture = shown
            with contextlib.suppress(self._av.InvalidDataError):  # It leaves a gap.
                for frame in packet.decode() if packet.stream is sound else ():
                    if self.clock_may_jump and packet.pos is None and reached > -math.inf:
                        frame.pts = None  # The demuxer has guessed it, at the first sample rate.
                    waiting.append(frame)
            while waiting and (time := self._heard(waiting[0], reached, picture)) is not None:
                reached = time + (frame := waiting.popleft()).samples / frame.sample_rate
                yield time, frame

    def _heard(self, frame: Any, reached: float, picture: float) -> float | None:
        """Where recordings are joined, the sound's clock jumps before or after the picture's.

        Returns None while the frame has to wait for that.
        """
        if math.isnan(time := self.shown(frame)):
            return reached if reached > -math.inf else 0.0
        if not self.clock_may_jump:
            return time
        times = (time + float(shift * self.stream.time_base) for shift in self._shifts[-2:])
        fitting = [
            t for t in times if t > reached - _SOUND_LEAD and abs(t - picture) < _LONGEST_JUMP
        ]
        return min(fitting, key=lambda t: abs(t - picture), default=None)

    def deinterlaced(self, frames: Iterator[Any]) -> Iterator[Any]:
        """Leaves the frames that are not marked as interlaced as they are."""
        for is_interlaced, own in itertools.groupby(frames, lambda frame: frame.interlaced_frame):
            yield from (_deinterlaced if is_interlaced else iter)(own)

    def shown(self, frame: Any) -> float:
        return math.nan if frame.time is None else frame.time - self.origin

    def check_whole(self) -> None:
        """After all the `frames`, refuses a file that has more than a few bad packets."""
        if self._torn:
            raise UserError(f"{self._path} is cut off: it ends in the middle of a frame.")
        if self.bad_packets > max(_MOST_BAD, _MOST_BAD_SHARE * self._count):
            raise UserError(
                f"{self._path} is damaged: {self.bad_packets} of its {self._count} packets cannot "
                "be decoded."
            )

    def rgb(self, frame: Any, width: int, height: int, as_played: bool = False) -> np.ndarray:
        """Returns the frame as it is stored, in a standard screen's colours."""
        is_hd = frame.width >= _HD[0] or frame.height >= _HD[1]
        if as_played and is_hd and frame.colorspace in (_UNSPECIFIED, _RESERVED):
            frame.colorspace = _BT709
        elif frame.colorspace == _RESERVED:
            frame.colorspace = _UNSPECIFIED
        elif frame.colorspace == _YCGCO:
            frame = self._from_ycgco(frame, width, height)
        elif frame.colorspace not in _CONVERTIBLE_MATRICES:
            raise UserError(
                f"{self._path} has a colour matrix, number {frame.colorspace} of ITU-T H.273, that "
                "cannot be converted here. Export the video with BT.709 colours."
            )
        screen = {"dst_color_trc": _SRGB, "dst_color_primaries": _BT709} if is_hdr(frame) else {}
        return self._scaler.reformat(
            frame, width, height, "rgb24", interpolation="AREA", **screen
        ).to_ndarray()

    def _from_ycgco(self, frame: Any, width: int, height: int) -> Any:
        """FFmpeg's scaler lacks this matrix, so it only scales the planes."""
        frame.colorspace = _UNSPECIFIED
        planes = frame.reformat(width, height, "yuv444p", interpolation="AREA").to_ndarray()
        frame.colorspace = _YCGCO  # The same frame may be asked for again.
        black, luma, chroma = (0, 255, 255) if frame.color_range == _FULL_RANGE else (16, 219, 224)
        y, (green, orange) = (planes[0] - float(black)) / luma, (planes[1:] - 128.0) / chroma
        rgb = np.stack([y - green + orange, y + green, y - green - orange], axis=-1)
        converted = self._av.VideoFrame.from_ndarray((255 * rgb.clip(0, 1)).round().astype("u1"))
        converted.color_trc, converted.color_primaries = frame.color_trc, frame.color_primaries
        return converted


def _raise_if_passing(error: Any, path: pathlib.Path, stream: Any) -> None:
    """A fault of the machine must not be taken, and remembered, for a fault of the video."""
    if isinstance(error, MemoryError) or error.errno == errno.EAGAIN:  # No thread could start.
        raise MemoryError from error
    if error.errno in (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.ETIMEDOUT):
        raise OSError(error.errno, error.strerror, str(path)) from error
    if stream:  # A decoder that gets no buffer calls the packet invalid.
        np.empty(_BYTES_A_PIXEL * stream.codec_context.width * stream.codec_context.height, "u1")


def _deinterlaced(frames: Iterator[Any]) -> Iterator[Any]:
    def chain(graph: Any, first: Any) -> list[Any]:
        kind = {name: getattr(first, name) for name in ("width", "height", "format", "time_base")}
        last = graph.add("bwdif", "mode=send_frame"), graph.add("buffersink")
        return [graph.add_buffer(**kind), *last]

    return filters.run(frames, chain)


def is_hdr(frame: Any) -> bool:
    return frame.color_trc in _HDR_TRANSFERS or frame.color_primaries == _BT2020


def orientation(frame: Any) -> tuple[bool, int, int]:
    """Returns whether the display matrix exchanges the axes, and then the sign of y and of x."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32, 5)
    exchanged = bool(abs(b) > abs(a))
    y, x = (b, c) if exchanged else (d, a)
    return exchanged, -1 if y < 0 else 1, -1 if x < 0 else 1


def duration(path: pathlib.Path) -> float:
    """Returns the seconds that the header states, or 0. It is quick, and may be wrong."""
    with contextlib.suppress(UserError), read(path) as reader:
        return max(reader.container.duration or 0, 0) / 1e6
    return 0


@contextlib.contextmanager
def read(path: pathlib.Path) -> Iterator[Reader]:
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
            check_side(path, max(codec.width, codec.height))
            yield Reader(path, container, stream)
    except av.FFmpegError as error:
        _raise_if_passing(error, path, None)
        is_invalid = isinstance(error, av.InvalidDataError | av.EOFError)
        cause = "it is not a video, or it is damaged" if is_invalid else error.strerror
        cause = cause if path.stat().st_size else "it is empty"
        raise UserError(f"{path} cannot be read: {cause}.") from error
