"""Runs frames through FFmpeg's filters."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from omnistvg_jax.core import optional


def run(frames: Iterable[Any], chain: Callable[[Any, Any], list[Any]]) -> Iterator[Any]:
    """`chain` takes a graph and the first frame, and returns the nodes from source to sink."""
    av = optional.require("av", "Reading video")
    if (first := next(frames := iter(frames), None)) is None:
        return
    graph = av.filter.Graph()
    graph.link_nodes(*chain(graph, first)).configure()
    for frame in itertools.chain([first], frames, [None]):
        graph.push(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.pull()
