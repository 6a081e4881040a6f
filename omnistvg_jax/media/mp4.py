"""Writes H.264 that browsers play."""

import fractions
import itertools
from collections.abc import Iterable
from typing import IO

import numpy as np

from omnistvg_jax.core import optional

_TICK = fractions.Fraction(1, 90_000)


def write(
    target: IO[bytes],
    frames: Iterable[np.ndarray],
    fps: float,
    crf: int = 23,
    times: np.ndarray | None = None,
) -> None:
    """Encodes RGB frames of even height and width. `times` are their starts, and then the end."""
    av = optional.require("av", "Writing video")
    with av.open(target, "w", format="mp4") as container:
        rate = fractions.Fraction(fps).limit_denominator(1001) or fractions.Fraction(1, 1001)
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", rate=rate, options=options)
        first = next(frames := iter(frames))
        stream.codec_context.height, stream.codec_context.width = first.shape[:2]
        stream.codec_context.pix_fmt = "yuv420p"
        if times is not None:
            # B-frames would make the muxer misjudge the length of a video with uneven times.
            stream.codec_context.time_base, stream.codec_context.max_b_frames = _TICK, 0
        tick = -1
        for index, rgb in enumerate(itertools.chain([first], frames)):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))
            if times is not None:
                tick = max(round(times[index] / _TICK), tick + 1)
                frame.pts, frame.time_base = tick, _TICK
            container.mux(stream.encode(frame))
        packets = stream.encode()
        if times is not None:  # A GIF may rest on its last frame.
            packets[-1].duration = max(round(times[index + 1] / _TICK) - tick, 1)
        container.mux(packets)
