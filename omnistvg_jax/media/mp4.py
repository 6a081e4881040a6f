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
    """Encodes RGB frames of even height and width. Without `times`, their rate is `fps`.

    `times` gives each frame's start in seconds, and then the end. `sound`, which needs `times`,
    holds PyAV's audio frames.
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
        if (next_sound := next(sound := iter(sound), None)) is not None:
            audio = container.add_stream("aac", next_sound.rate, layout=next_sound.layout.name)
        tick = -1
        for index, rgb in enumerate(itertools.chain([first], frames)):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))
            if times is not None:
                tick = max(round(times[index] / _TICK), tick + 1)
                frame.pts, frame.time_base = tick, _TICK
            container.mux(stream.encode(frame))
            # Interleave the audio with the video, so that a player finds both in one place.
            while next_sound is not None and next_sound.time <= tick * _TICK:
                container.mux(audio.encode(next_sound))
                next_sound = next(sound, None)
        packets = stream.encode()
        if times is not None:  # The last frame may be shown for long, as in a GIF.
            packets[-1].duration = max(round(times[index + 1] / _TICK) - tick, 1)
        container.mux(packets)
        if container.streams.audio:
            for frame in [*filter(None, [next_sound]), *sound, None]:  # None flushes the encoder.
                container.mux(audio.encode(frame))
