"""Reads, decodes and augments training batches ahead of the trainer, with Grain."""

import contextlib
import functools
import os
from collections.abc import Generator
from typing import Any

import grain
import jax
import numpy as np

from omnistvg_jax.core import user_code
from omnistvg_jax.core.arrays import Batch, stack
from omnistvg_jax.core.batch_stages import Stage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.batch_sampler import BatchSampler, OrderedSampler


class Loader:
    def __init__(
        self,
        task: Task,
        split: Split,
        sampler: OrderedSampler | None = None,
        stage: Stage | None = None,
    ) -> None:
        """By default the videos are shuffled and cropped in time, as in training's first stage."""
        self._task, self.split, config = task, split, task.config
        self.tokens = buckets.round_up(task.model.max_tokens(split))
        self._augment = user_code.bind(config, "augment")
        self.sampler: Any = sampler or BatchSampler(
            split.summaries,
            task.sample_window,
            batch_size=config.train.batch_size,
            num_buckets=config.data.buckets,
            fill_buckets=config.data.fill_buckets,
            seed=config.seed,
            group_size=config.train.group_size,
            stage=stage,
        )

    def batches(
        self, first: int, end: int, indices: np.ndarray, pad_with: int = 0
    ) -> Generator[Batch, None, None]:
        """Yields the microbatches of the steps `[first, end)`. Only a few are in memory at once.

        Args:
            indices: [microbatches, rows] each row's index in the global batch, or -1 for padding.
            pad_with: the index of the video that padding repeats. Zeros could make a loss NaN.
        """
        threads, rows = min(os.cpu_count() or 1, 32), indices.shape[1]

        @functools.lru_cache(4)
        def lengths(step: int) -> np.ndarray:
            frames = self.sampler.microbatch_frames(step, len(indices))
            return np.maximum(frames, self.sampler.draws(step)[pad_with].frames)

        def read(position: int) -> Batch:
            step, row = divmod(position, indices.size)
            index, frames = indices.flat[row], int(lengths(step)[row // rows])
            example = self.example(step, int(index) if index >= 0 else pad_with, frames)
            return example.replace(index=index)

        examples = grain.MapDataset.range(first * indices.size, end * indices.size).map(read)
        options = grain.ReadOptions(threads, prefetch_buffer_size=max(rows, threads))
        batches = examples.to_iter_dataset(options).batch(rows, batch_fn=lambda x: stack(x, rows))
        prefetched = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        with contextlib.closing(iter(prefetched)) as iterator:
            yield from iterator

    def longest(self) -> Batch:
        """Returns a batch of one video, padded to the longest bucket."""
        return stack([self.example(self.sampler.first_step, 0, self.sampler.buckets[-1])], 1)

    def example(self, step: int, index: int, frames: int) -> Batch:
        """Returns one video of a step, padded to `frames` and without a batch axis."""
        draw = self.sampler.draws(step)[index]
        rng = np.random.default_rng([self.sampler.seed, 2, draw.position])
        sample, labels = self._task.read_labelled(self.split, draw.crop.summary, draw.crop.window)
        example = self._task.model.example(sample, labels, rng, frames, self.tokens)
        if self._augment:
            expected, example = _shapes(example), self._augment(example, rng)
            if (found := _shapes(example)) != expected:
                name = next(
                    name for name in expected | found if found.get(name) != expected.get(name)
                )
                raise UserError(
                    "config.code.augment must return a Batch of the same shapes and types, but "
                    f"batch{name} changed from {expected.get(name)} to {found.get(name)}."
                )
        return example.replace(index=np.int32(index))


def _shapes(example: Any) -> dict[str, str]:
    leaves = ((path, np.asarray(x)) for path, x in jax.tree.leaves_with_path(example))
    return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}
