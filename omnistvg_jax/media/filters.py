"""Runs frames through FFmpeg's filters."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from omnistvg_jax.core import optional


def run(frames: Iterable[Any], *filters: tuple[str, str]) -> Iterator[Any]:
    """Applies (name, arguments) filters in turn to PyAV's audio or video frames of one format."""
    av = optional.require("av", "Reading video")
    if not filters or (first := next(frames := iter(frames), None)) is None:
        yield from frames
        return
    graph = av.filter.Graph()
    if isinstance(first, av.AudioFrame):
        audio = {"format": first.format.name, "layout": first.layout.name}
        source = graph.add_abuffer(**audio, sample_rate=first.rate, time_base=first.time_base)
        sink = graph.add("abuffersink")
    else:
        video = {"width": first.width, "height": first.height, "format": first.format}
        source, sink = graph.add_buffer(**video, time_base=first.time_base), graph.add("buffersink")
    graph.link_nodes(source, *itertools.starmap(graph.add, filters), sink).configure()
    for frame in itertools.chain([first], frames, [None]):
        graph.push(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.pull()
