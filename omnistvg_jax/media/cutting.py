"""Cuts a stretch out of a video, with its sound."""

import contextlib
import fractions
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import optional, outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import ffmpeg, mp4, origins
from omnistvg_jax.media.video import Video

_CRF = 18
_SAMPLE_RATE = 48_000


def check_name(path: pathlib.Path) -> None:
    if path.suffix.lower() != ".mp4":
        raise UserError(f"A clip is an mp4 file, so {path} needs that ending.")


def write(path: pathlib.Path, video: Video, frames: range) -> None:
    """It is encoded anew, since a copy could begin only at a key frame."""
    check_name(path)
    size = [max(side - side % 2, 2) for side in (video.height, video.width)]
    times = video.times[frames.start : frames.stop + 1]
    sound = () if video.images else _sound(video.path, times[0], times[-1])
    with outputs.writing(path) as partial, partial.open("wb") as file:
        pictures, origin = video.frames(frames, size), origins.comment(video.path)
        mp4.write(file, pictures, video.fps, _CRF, times - times[0], sound, origin)


def _sound(path: pathlib.Path, start: float, end: float) -> Iterator[Any]:
    """Yields mono or stereo that begins at 0, with silence wherever the file has a gap."""
    av = optional.require("av", "Reading video")
    with ffmpeg.read(path) as reader:
        heard = _counted_from(start, end, reader.sound_from(start))
        if (first := next(heard, None)) is None:
            return
        graph, layout = av.filter.Graph(), "mono" if first.layout.nb_channels == 1 else "stereo"
        kind = {"format": first.format, "sample_rate": first.sample_rate}
        graph.link_nodes(
            graph.add_abuffer(**kind, layout=first.layout.name, time_base=first.time_base),
            graph.add("aresample", f"{_SAMPLE_RATE}:async=1:first_pts=0"),
            graph.add("atrim", f"end={end - start:.6f}"),
            graph.add("aformat", f"sample_fmts=fltp:channel_layouts={layout}"),
            graph.add("abuffersink"),
        ).configure()
        for frame in itertools.chain([first], heard, [None]):
            with contextlib.suppress(av.BlockingIOError, av.EOFError):
                graph.push(frame)
                while True:
                    yield graph.pull()


def _counted_from(start: float, end: float, heard: Iterator[tuple[float, Any]]) -> Iterator[Any]:
    for seconds, frame in itertools.takewhile(lambda pair: pair[0] < end, heard):
        if seconds + frame.samples / frame.sample_rate > start:
            frame.time_base = fractions.Fraction(1, frame.sample_rate)
            frame.pts = round((seconds - start) * frame.sample_rate)
            yield frame
