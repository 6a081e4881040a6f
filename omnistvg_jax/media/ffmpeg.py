"""Decodes a file with PyAV, and handles damage, timestamps and colours as a video player does."""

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

_AUDIO_PREROLL_SECONDS = 1  # An audio decoder needs some packets before the first that we use.
_MAX_JUMP_SECONDS = 10  # A longer gap means a new recording, as with FFmpeg's -dts_delta_threshold.
_MAX_BAD_PACKETS, _MAX_BAD_FRACTION = 2, 0.1  # A file is refused if it exceeds both.
# Codes of ITU-T H.273.
_BT709, _UNSPECIFIED, _BT2020, _SRGB, _HDR_TRANSFERS = 1, 2, 9, 13, (16, 18)
_CONVERTIBLE_MATRICES, _RESERVED, _YCGCO = (0, 1, 2, 4, 5, 6, 7, 9), 3, 8
_FULL_RANGE = 2


class Reader:
    """One pass over an open file. Times are in seconds from the file's start."""

    def __init__(self, path: pathlib.Path, container: Any, stream: Any) -> None:
        self._av = optional.require("av", "Reading video")
        self._path, self.container, self.stream = path, container, stream
        self._scaler = self._av.video.reformatter.VideoReformatter()  # Caches the HDR tables.
        self.start_time: float = (container.start_time or 0) / 1e6
        self._shifts = [0]  # The offset added to each joined recording's timestamps, in ticks.
        self.bad_packets, self.jumps, self._num_packets, self._is_truncated = 0, 0, 0, False

    @property
    def clock_may_jump(self) -> bool:
        """Whether timestamps may be discontinuous, as in MPEG-TS files joined end to end."""
        return bool(self.container.format.flags & self._av.format.Flags.ts_discont.value)

    @property
    def is_indexed(self) -> bool:
        """Whether the format lists its key frames, so that seeking is reliable."""
        return self.container.format.name.startswith(("mov,", "matroska,"))

    def packet_time(self, packet: Any) -> tuple[float, float]:
        """Returns a packet's presentation time, or NaN if it has none, and its duration."""
        stamp, unit = packet.dts if packet.pts is None else packet.pts, float(packet.time_base or 0)
        start = math.nan if stamp is None else stamp * unit - self.start_time
        return start, (packet.duration or 0) * unit

    def packets(self) -> Iterator[Any]:
        """Yields the packets of every stream, with the video's timestamps made continuous."""
        may_jump, shift, previous, step, end = self.clock_may_jump, 0, None, 1, 0
        for packet in self.container.demux():
            if may_jump and packet.stream is self.stream and None not in (packet.dts, packet.pts):
                if previous is not None:
                    if 0 <= packet.dts - previous <= step + _MAX_JUMP_SECONDS / packet.time_base:
                        step = packet.dts - previous or step
                    else:
                        shift, self.jumps = end - packet.pts, self.jumps + 1
                        self._shifts.append(shift)
                previous, step = packet.dts, packet.duration or step
                end = max(end, packet.pts + shift + step)
                packet.dts, packet.pts = packet.dts + shift, packet.pts + shift
            yield packet

    def frames(self) -> Iterator[Any]:
        """Yields the decoded frames. It skips undecodable packets, counted in `bad_packets`."""
        for packet in self.packets():
            if packet.stream is self.stream and packet.size:  # An empty one repeats a frame.
                self._num_packets, self._is_truncated = self._num_packets + 1, False
                try:
                    yield from packet.decode()
                except self._av.FFmpegError as error:
                    _raise_if_transient(error, self._path, self.stream)
                    self.bad_packets, self._is_truncated = self.bad_packets + 1, packet.is_corrupt
        for frame in self.stream.decode(None):
            frame.time_base = self.stream.time_base
            yield frame

    def frames_from(self, seconds: float) -> Iterator[Any]:
        """Yields frames from the key frame before that time, or from the first if seeks fail."""
        for early in (0, 1):  # An open group of pictures needs the key frame before its own.
            with contextlib.suppress(self._av.FFmpegError, StopIteration):
                self._seek(seconds - early)
                if self.frame_time(first := next(frames := self.frames())) <= seconds + 1e-6:
                    yield from itertools.chain([first], frames)
                    return
        with read(self._path) as again:
            yield from again.frames()

    def _seek(self, seconds: float) -> None:
        tick = round((seconds + self.start_time) / self.stream.time_base)
        self.container.seek(tick, stream=self.stream)

    def audio_from(self, seconds: float) -> Iterator[tuple[float, Any]]:
        """Yields the time and frame of this video stream's audio, from before `seconds` on."""
        if (audio := self.container.streams.best("audio", self.stream)) is None:
            return
        if audio.codec_context is None:
            raise UserError(f"{self._path} has sound that FFmpeg cannot decode.")
        if self.is_indexed and (early := seconds - _AUDIO_PREROLL_SECONDS) > 0:
            with contextlib.suppress(self._av.FFmpegError):
                self._seek(early)
        pending: collections.deque[Any] = collections.deque(maxlen=256)
        end, video_time = -math.inf, 0.0
        for packet in self.packets():
            if packet.stream is self.stream and not math.isnan(at := self.packet_time(packet)[0]):
                video_time = at
            with contextlib.suppress(self._av.InvalidDataError):  # It leaves a gap.
                for frame in packet.decode() if packet.stream is audio else ():
                    if self.clock_may_jump and packet.pos is None and end > -math.inf:
                        frame.pts = None  # The demuxer has guessed it, at the first sample rate.
                    pending.append(frame)
            while pending and (time := self._audio_time(pending[0], end, video_time)) is not None:
                end = time + (frame := pending.popleft()).samples / frame.sample_rate
                yield time, frame

    def _audio_time(self, frame: Any, end: float, video_time: float) -> float | None:
        """Returns the time of an audio frame, given the `end` of the previous one.

        Where recordings are joined, the audio's timestamps may jump before the video's do. The
        result is None until the video has jumped too.
        """
        if math.isnan(time := self.frame_time(frame)):
            return end if end > -math.inf else 0.0
        if not self.clock_may_jump:
            return time
        times = (time + float(shift * self.stream.time_base) for shift in self._shifts[-2:])
        later = (t for t in times if t > end - _AUDIO_PREROLL_SECONDS)
        near = (t for t in later if abs(t - video_time) < _MAX_JUMP_SECONDS)
        return min(near, key=lambda t: abs(t - video_time), default=None)

    def frame_time(self, frame: Any) -> float:
        return math.nan if frame.time is None else frame.time - self.start_time

    def check_intact(self) -> None:
        """Refuses a truncated or badly damaged file. Call it after decoding every frame."""
        if self._is_truncated:
            raise UserError(f"{self._path} is cut off: it ends in the middle of a frame.")
        if self.bad_packets > max(_MAX_BAD_PACKETS, _MAX_BAD_FRACTION * self._num_packets):
            share = f"{self.bad_packets} of its {self._num_packets} packets"
            raise UserError(f"{self._path} is damaged: {share} cannot be decoded.")

    def rgb(self, frame: Any, width: int, height: int, as_played: bool = False) -> np.ndarray:
        """Returns the frame as [height, width, 3] sRGB, without applying its rotation."""
        is_hd = frame.width >= 1280 or frame.height > 576  # Players take untagged HD for BT.709.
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
        target = {"dst_color_trc": _SRGB, "dst_color_primaries": _BT709} if is_hdr(frame) else {}
        rgb = self._scaler.reformat(frame, width, height, "rgb24", interpolation="AREA", **target)
        return rgb.to_ndarray()

    def _from_ycgco(self, frame: Any, width: int, height: int) -> Any:
        """Converts YCgCo to RGB in NumPy, because FFmpeg's scaler lacks that colour matrix."""
        frame.colorspace = _UNSPECIFIED
        planes = frame.reformat(width, height, "yuv444p", interpolation="AREA").to_ndarray()
        frame.colorspace = _YCGCO  # The same frame may be asked for again.
        black, luma, chroma = (0, 255, 255) if frame.color_range == _FULL_RANGE else (16, 219, 224)
        y, (green, orange) = (planes[0] - float(black)) / luma, (planes[1:] - 128.0) / chroma
        rgb = np.stack([y - green + orange, y + green, y - green - orange], axis=-1)
        converted = self._av.VideoFrame.from_ndarray((255 * rgb.clip(0, 1)).round().astype("u1"))
        converted.color_trc, converted.color_primaries = frame.color_trc, frame.color_primaries
        return converted


def _raise_if_transient(error: Any, path: pathlib.Path, stream: Any) -> None:
    """Raises if the machine failed and not the video, so that the video is not recorded as bad."""
    if isinstance(error, MemoryError) or error.errno == errno.EAGAIN:  # No thread could start.
        raise MemoryError from error
    if error.errno in (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.ETIMEDOUT):
        raise OSError(error.errno, error.strerror, str(path)) from error
    if stream:  # A decoder that is out of memory reports an invalid packet, so try an allocation.
        np.empty(8 * stream.codec_context.width * stream.codec_context.height, "u1")


def deinterlaced(frames: Iterator[Any]) -> Iterator[Any]:
    for is_interlaced, run in itertools.groupby(frames, lambda frame: frame.interlaced_frame):
        chain = [("bwdif", "mode=send_frame")] if is_interlaced else []
        yield from filters.run(run, *chain)


def is_hdr(frame: Any) -> bool:
    return frame.color_trc in _HDR_TRANSFERS or frame.color_primaries == _BT2020


def orientation(frame: Any) -> tuple[bool, int, int]:
    """Returns whether the display matrix transposes the frame, and then the sign of y and of x."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32, 5)
    transposed = bool(abs(b) > abs(a))
    y, x = (b, c) if transposed else (d, a)
    return transposed, -1 if y < 0 else 1, -1 if x < 0 else 1


def duration(path: pathlib.Path) -> float:
    """Returns the seconds that the header states, or 0. It is quick, and may be wrong."""
    with contextlib.suppress(UserError), read(path) as reader:
        return max(reader.container.duration or 0, 0) / 1e6
    return 0


@contextlib.contextmanager
def read(path: pathlib.Path) -> Iterator[Reader]:
    """Opens a file's main video stream, and turns FFmpeg's errors into `UserError`s."""
    av = optional.require("av", "Reading video")
    # Before version 19, PyAV fails on tags that are not UTF-8 unless it is given this.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # An absolute path cannot be taken for one of FFmpeg's protocols, such as "http:".
        with av.open(str(path.absolute()), **lenient) as container:
            stream = container.streams.best("video")
            cover = stream is not None and stream.disposition & av.stream.Disposition.attached_pic
            if stream is None or cover or container.format.name == "tty":  # A text file.
                raise UserError(f"{path} has no video stream.")
            codec = stream.codec_context
            if codec is None:
                raise UserError(f"{path} has a video codec that FFmpeg cannot decode.")
            check_side(path, max(codec.width, codec.height))
            yield Reader(path, container, stream)
    except av.FFmpegError as error:
        _raise_if_transient(error, path, None)
        is_invalid = isinstance(error, av.InvalidDataError | av.EOFError)
        cause = "it is not a video, or it is damaged" if is_invalid else error.strerror
        cause = cause if path.stat().st_size else "it is empty"
        raise UserError(f"{path} cannot be read: {cause}.") from error
