"""Runs the model over a split, giving it each record's video and sentence and nothing else."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from omnistvg_jax.ops import buckets
from omnistvg_jax.preprocessing.sampling import Clip
from omnistvg_jax.splits import Split, Summary
from omnistvg_jax.structs import TubeInputs
from omnistvg_jax.tasks.base import Forward
from omnistvg_jax.tasks.tubes.decoding import FrameOutputs
from omnistvg_jax.tasks.tubes.examples import Examples


def run(
    split: Split,
    examples: Examples,
    forward: Forward,
    num_buckets: int,
    passes: Callable[[int], Sequence[slice]],
) -> Iterator[tuple[Summary, Clip, list[FrameOutputs]]]:
    """Yields each video with the outputs for each of its `passes(length)` over the frames."""
    tokens = examples.token_length(split.summaries)
    lengths = [len(range(s["length"])[p]) for s in split.summaries for p in passes(s["length"])]
    sizes = buckets.choose(lengths, num_buckets)

    def tagged_inputs() -> Iterator[tuple[Any, TubeInputs]]:
        for summary in split.summaries:
            clip = Clip.from_record(split.read(summary))
            clip = dataclasses.replace(clip, caption=summary["caption"])
            for number, frames in enumerate(passes(summary["length"])):
                part = clip.select(frames)
                inputs = examples.inputs(part, buckets.fit(len(part.jpegs), sizes), tokens)
                yield (summary, clip, number, len(part.jpegs)), inputs

    done: dict[str, dict[int, FrameOutputs]] = collections.defaultdict(dict)
    for (summary, clip, number, length), outputs in forward(tagged_inputs()):
        key = summary["key"]
        done[key][number] = jax.tree.map(operator.itemgetter(slice(length)), outputs)
        if len(done[key]) == len(passes(summary["length"])):
            yield summary, clip, [part for _, part in sorted(done.pop(key).items())]
