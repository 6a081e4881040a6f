"""Training batches, read and decoded ahead of the trainer by Grain."""

import os
from collections.abc import Generator

import grain
import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax.pipelines.schedule import Schedule
from omnistvg_jax.splits import Split
from omnistvg_jax.structs import Batch, stack
from omnistvg_jax.tasks.base import Task


class Loader:
    def __init__(self, task: Task, split: Split, config: ConfigDict) -> None:
        self._task, self._split = task, split
        self._tokens = task.token_length(split.summaries)
        self.schedule = Schedule(
            split.summaries,
            task.draw_window,
            batch_size=config.train.batch_size,
            num_buckets=config.data.buckets,
            fill_buckets=config.data.fill_buckets,
            seed=config.seed,
        )

    def batches(self, first: int, end: int, *, rows: int) -> Generator[Batch, None, None]:
        """Yields the batches of steps `[first, end)`, each padded to `rows` videos."""
        size, threads = self.schedule.batch_size, min(os.cpu_count() or 1, 32)

        def collate(examples: list[Batch]) -> Batch:
            return stack(examples, rows).replace(mask=np.arange(rows) < size)

        examples = grain.MapDataset.range(first * size, end * size).map(self._example)
        options = grain.ReadOptions(threads, prefetch_buffer_size=max(size, threads))
        batches = examples.to_iter_dataset(options).batch(size, batch_fn=collate)
        iterator = iter(
            grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        )
        try:
            yield from iterator
        finally:
            iterator.close()

    def _example(self, number: int) -> Batch:
        step, place = divmod(number, self.schedule.batch_size)
        slots, frames = self.schedule.step(step)
        summary, window = slots[place].summary, slots[place].window
        rng = np.random.default_rng([self.schedule.seed, 2, number])
        record = self._split.read(summary)
        return self._task.training_example(record, summary, window, rng, frames, self._tokens)
