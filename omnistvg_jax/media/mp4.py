"""Writes H.264 that browsers play."""

import fractions
import itertools
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from omnistvg_jax.core import optional

_TICK = fractions.Fraction(1, 90_000)
_BT601 = 6  # The matrix that PyAV converts with. Untagged, players would take another for HD.


def write(
    target: IO[bytes],
    frames: Iterable[np.ndarray],
    fps: float,
    crf: int = 23,
    times: np.ndarray | None = None,
    sound: Iterable[Any] = (),
    comment: str = "",
) -> None:
    """Encodes RGB frames of even height and width. `times` are their starts, and then the end.

    `sound` is PyAV's audio frames.
    """
    av = optional.require("av", "Writing video")
    with av.open(target, "w", format="mp4") as container:
        if comment:
            container.metadata["comment"] = comment
        rate = fractions.Fraction(fps).limit_denominator(1001) or fractions.Fraction(1, 1001)
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", rate=rate, options=options)
        first = next(frames := iter(frames))
        stream.codec_context.height, stream.codec_context.width = first.shape[:2]
        stream.codec_context.pix_fmt = "yuv420p"
        if times is not None:
            # B-frames would make the muxer misjudge the length of a video with uneven times.
            stream.codec_context.time_base, stream.codec_context.max_b_frames = _TICK, 0
            stream.codec_context.colorspace = _BT601
        tick, track = -1, _SoundTrack(container, sound)
        for index, rgb in enumerate(itertools.chain([first], frames)):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))
            if times is not None:
                tick = max(round(times[index] / _TICK), tick + 1)
                frame.pts, frame.time_base = tick, _TICK
            container.mux(stream.encode(frame))
            track.write_until(index / fps if times is None else times[index])
        packets = stream.encode()
        if times is not None:  # A GIF may rest on its last frame.
            packets[-1].duration = max(round(times[index + 1] / _TICK) - tick, 1)
        container.mux(packets)
        track.finish()


class _SoundTrack:
    """It is written along with the picture, so that a player finds both in one place."""

    def __init__(self, container: Any, frames: Iterable[Any]) -> None:
        self._container, self._frames, self._stream = container, iter(frames), None
        if (first := next(self._frames, None)) is not None:
            self._stream = container.add_stream("aac", first.sample_rate, layout=first.layout.name)
        self._next = first

    def write_until(self, seconds: float) -> None:
        while self._stream and self._next is not None and self._next.time <= seconds:
            self._container.mux(self._stream.encode(self._next))
            self._next = next(self._frames, None)

    def finish(self) -> None:
        self.write_until(np.inf)
        if self._stream:
            self._container.mux(self._stream.encode())
