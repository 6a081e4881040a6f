"""Cuts a stretch out of a video, with its sound."""

import fractions
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import ffmpeg, filters, mp4, origins
from omnistvg_jax.media.video import Video

_CRF = 18
_SAMPLE_RATE = 48_000
_SLIP = 0.01  # The seconds by which the sound may be out of step before a gap is filled.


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
        pictures, origin = video.frames(frames, size, as_played=True), origins.comment(video.path)
        mp4.write(file, pictures, video.fps, _CRF, times - times[0], sound, origin)


def _sound(path: pathlib.Path, start: float, end: float) -> Iterator[Any]:
    """Yields mono or stereo that begins at 0, with silence wherever the file has a gap."""
    with ffmpeg.read(path) as reader:
        heard = _counted_from(start, end, reader.sound_from(start))
        if (first := next(heard, None)) is None:
            return
        layout = "mono" if first.layout.nb_channels == 1 else "stereo"
        uniform = f"sample_fmts=fltp:sample_rates={_SAMPLE_RATE}:channel_layouts={layout}"

        def converting(graph: Any, frame: Any, *between: Any) -> list[Any]:
            last = graph.add("aformat", uniform), graph.add("abuffersink")
            return [_source(graph, frame), *between, *last]

        def in_step(graph: Any, frame: Any) -> list[Any]:
            filled = graph.add("aresample", f"async=1:min_hard_comp={_SLIP}:first_pts=0")
            return converting(graph, frame, filled, graph.add("atrim", f"end={end - start:.6f}"))

        # A broadcast changes its channels from one programme to the next.
        stretches = itertools.groupby(itertools.chain([first], heard), _kind)
        converted = (frame for _, own in stretches for frame in filters.run(own, converting))
        yield from filters.run(converted, in_step)


def _kind(frame: Any) -> tuple[str, int, str]:
    return frame.format.name, frame.sample_rate, frame.layout.name


def _source(graph: Any, frame: Any) -> Any:
    kind = dict(zip(("format", "sample_rate", "layout"), _kind(frame), strict=True))
    return graph.add_abuffer(**kind, time_base=frame.time_base)


def _counted_from(start: float, end: float, heard: Iterator[tuple[float, Any]]) -> Iterator[Any]:
    for seconds, frame in itertools.takewhile(lambda pair: pair[0] < end, heard):
        if seconds + frame.samples / frame.sample_rate > start:
            frame.time_base = fractions.Fraction(1, frame.sample_rate)
            frame.pts = round((seconds - start) * frame.sample_rate)
            yield frame
