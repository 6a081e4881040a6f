"""Runs the model over a split, giving it each record's video and sentence and nothing else."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import tqdm

from omnistvg_jax.errors import UserError
from omnistvg_jax.ops import buckets
from omnistvg_jax.preprocessing.sampling import Clip
from omnistvg_jax.splits import Split, Summary
from omnistvg_jax.structs import TubeInputs
from omnistvg_jax.tasks.base import Forward
from omnistvg_jax.tasks.tubes.decoding import FrameOutputs
from omnistvg_jax.tasks.tubes.examples import Examples


def swap_sentences(split: Split) -> Split:
    """Gives each video the sentence of the next one that has a different sentence."""
    captions = [summary["caption"] for summary in split.summaries]
    if len(set(captions)) < 2:
        raise UserError("Swapping sentences needs at least two different ones in the split.")
    swapped, other = [], next(caption for caption in captions if caption != captions[-1])
    for summary, following in zip(split.summaries[::-1], [other, *captions[:0:-1]], strict=True):
        other = other if following == summary["caption"] else following
        swapped.append({**summary, "caption": other})
    return dataclasses.replace(split, summaries=swapped[::-1])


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
        for summary in tqdm.tqdm(split.summaries, "Evaluating", unit="video", leave=False):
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
