"""Cuts a clip out of a video, with its sound."""

import fractions
import itertools
import numbers
import pathlib
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import limits, outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import ffmpeg, filters, mp4, origins
from omnistvg_jax.media.video import Video

MARGIN = 3.0  # The seconds that a clip shows before its event, and after it.
_CRF = 18
_MAX_DRIFT_SECONDS = 0.01  # Any longer gap in the audio is filled with silence.


def check_name(path: pathlib.Path) -> None:
    if path.suffix.lower() != ".mp4":
        raise UserError(f"A clip is an mp4 file, so {path} needs that ending.")


def check_margin(seconds: float) -> None:
    if not (isinstance(seconds, numbers.Real) and 0 <= seconds <= limits.SECONDS):
        raise UserError(f"margin must be from 0 to {limits.SECONDS:,} seconds, not {seconds!r}.")


def with_margin(video: Video, frames: range, seconds: float) -> range:
    """Adds that much time on each side of the frames, as far as the video reaches."""
    check_margin(seconds)
    start, end = video.times[[frames.start, frames.stop]].tolist()
    wider = video.frames_between(max(start - seconds, 0), end + seconds)
    return range(min(wider.start, frames.start), max(wider.stop, frames.stop))


def write(path: pathlib.Path, video: Video, frames: range) -> None:
    """Writes those frames as mp4. It re-encodes, since a copy could begin only at a key frame."""
    check_name(path)
    size = [max(side - side % 2, 2) for side in (video.height, video.width)]
    times = video.times[frames.start : frames.stop + 1]
    audio = () if video.images else _read_audio(video.path, times[0], times[-1])
    with outputs.writing(path) as partial, partial.open("wb") as file:
        pictures, origin = video.frames(frames, size, as_played=True), origins.comment(video.path)
        mp4.write(file, pictures, video.fps, _CRF, times - times[0], audio, origin)


def _read_audio(path: pathlib.Path, start: float, end: float) -> Iterator[Any]:
    """Yields the audio between those seconds as mono or stereo frames, timed from 0."""
    with ffmpeg.read(path) as reader:
        frames = _retimed(reader.audio_from(start), start, end)
        if (first := next(frames, None)) is None:
            return
        layout = "mono" if first.layout.nb_channels == 1 else "stereo"
        convert = "aformat", f"sample_fmts=fltp:sample_rates=48000:channel_layouts={layout}"
        fill_gaps = "aresample", f"async=1:min_hard_comp={_MAX_DRIFT_SECONDS}:first_pts=0"
        # A broadcast can change its audio format from one programme to the next.
        runs = itertools.groupby(
            itertools.chain([first], frames), lambda x: (x.format.name, x.rate, x.layout.name)
        )
        converted = (frame for _, run in runs for frame in filters.run(run, convert))
        yield from filters.run(converted, fill_gaps, ("atrim", f"end={end - start:.6f}"), convert)


def _retimed(audio: Iterator[tuple[float, Any]], start: float, end: float) -> Iterator[Any]:
    for seconds, frame in itertools.takewhile(lambda pair: pair[0] < end, audio):
        if seconds + frame.samples / frame.sample_rate > start:
            frame.time_base = fractions.Fraction(1, frame.sample_rate)
            frame.pts = round((seconds - start) * frame.sample_rate)
            yield frame
