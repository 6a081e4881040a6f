"""Reads, decodes and augments training batches ahead of the trainer, with Grain."""

import contextlib
import os
from collections.abc import Generator

import grain
import numpy as np

from omnistvg_jax.core.arrays import Batch, stack
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.batch_sampler import BatchSampler


class Loader:
    def __init__(self, task: Task, split: Split) -> None:
        self._task, self.split, config = task, split, task.config
        self.tokens = buckets.round_up(task.model.max_tokens(split))
        self.sampler = BatchSampler(
            split.summaries,
            task.sample_window,
            batch_size=config.train.batch_size,
            num_buckets=config.data.buckets,
            fill_buckets=config.data.fill_buckets,
            seed=config.seed,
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

        def read(position: int) -> Batch:
            step, row = divmod(position, indices.size)
            index = indices.flat[row]
            return self._example(step, int(index) if index >= 0 else pad_with).replace(index=index)

        examples = grain.MapDataset.range(first * indices.size, end * indices.size).map(read)
        options = grain.ReadOptions(threads, prefetch_buffer_size=max(rows, threads))
        batches = examples.to_iter_dataset(options).batch(rows, batch_fn=lambda x: stack(x, rows))
        prefetched = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        with contextlib.closing(iter(prefetched)) as iterator:
            yield from iterator

    def longest(self) -> Batch:
        """Returns a batch of one video, padded to the longest bucket."""
        return stack([self._example(0, 0, self.sampler.buckets[-1]).replace(index=np.int32(0))], 1)

    def _example(self, step: int, index: int, frames: int = 0) -> Batch:
        crops, bucket = self.sampler.step(step)
        crop = crops[index]
        rng = np.random.default_rng([self.sampler.seed, 2, step * len(crops) + index])
        sample, labels = self._task.read_labelled(self.split, crop.summary, crop.window)
        return self._task.model.example(sample, labels, rng, frames or bucket, self.tokens)
