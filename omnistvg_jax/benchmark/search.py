"""Times a search of made-up features, with the real text encoder."""

import functools
import pathlib
import statistics
import tempfile
import tracemalloc
from typing import Any

import numpy as np
from PIL import Image

from omnistvg_jax.benchmark.timing import timed
from omnistvg_jax.core.devices import peak_host_memory
from omnistvg_jax.formats.search_index import IndexEntry
from omnistvg_jax.inference.library import Library

_VIDEO_SECONDS = 60


def measure(hours: float, repeats: int, scorer: str | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        (folder := pathlib.Path(name, "videos")).mkdir()
        library = Library(folder, index=(place := pathlib.Path(name, "index")), scorer=scorer)
        indexer, rng = library._indexer, np.random.default_rng(0)
        [width] = library._scorer.embed(Image.new("RGB", (1, 1))).shape
        videos, edges = max(round(hours * 3600 / _VIDEO_SECONDS), 1), np.arange(_VIDEO_SECONDS + 1)
        for number in range(videos):
            (path := folder / f"{number}.mp4").touch()
            features = rng.standard_normal((_VIDEO_SECONDS, width), np.float32) / width**0.5
            indexer.index.write(
                indexer.key(path.name), IndexEntry(features, 25 * edges, 1.0 * edges)
            )
        first, *further = (
            timed(functools.partial(library.search, f"a person opens door number {number}"))
            for number in range(repeats + 1)
        )
        del library._indexer  # Loading the model sets the process's peak, which hides the index.
        tracemalloc.start()
        library.search("a person opens a door")
        _, allocated = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return {
            "videos": videos,
            "frames": videos * _VIDEO_SECONDS,
            "index_mb": sum(path.stat().st_size for path in place.glob("*/*")) / 1e6,
            "first_sentence_s": first,
            "further_sentence_s": statistics.median(further),
            "search_memory_mib": allocated / 2**20,
            "peak_memory_mib": peak_host_memory() / 2**20,
        }
