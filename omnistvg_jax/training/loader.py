"""Training batches, read and decoded ahead of the trainer by Grain."""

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

    def videos_of(self, step: int) -> list[str]:
        return [slot.summary.key for slot in self.sampler.step(step)[0]]

    def batches(
        self, first: int, end: int, places: np.ndarray, filler: int = 0
    ) -> Generator[Batch, None, None]:
        """Yields the microbatches of the steps `[first, end)`, reading only the videos in `places`.

        It holds a few microbatches and a video for each thread, however large the batch is.

        Args:
            places: [microbatches, rows] places in the step's batch; -1 pads.
            filler: the place of the video that the padding repeats. A loss might divide by zeros.
        """
        threads, rows = min(os.cpu_count() or 1, 32), places.shape[1]

        def read(number: int) -> tuple[Batch, np.int32]:
            step, index = divmod(number, places.size)
            place = places.flat[index]
            return self._example(step, int(place) if place >= 0 else filler), place

        def collate(items: list[tuple[Batch, np.int32]]) -> Batch:
            batch = stack([example for example, _ in items], rows)
            return batch.replace(index=np.array([place for _, place in items]))

        examples = grain.MapDataset.range(first * places.size, end * places.size).map(read)
        options = grain.ReadOptions(threads, prefetch_buffer_size=max(rows, threads))
        batches = examples.to_iter_dataset(options).batch(rows, batch_fn=collate)
        iterator = iter(
            grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        )
        try:
            yield from iterator
        finally:
            iterator.close()

    def longest(self) -> Batch:
        """Returns one video, padded as in the longest steps."""
        example = self._example(0, 0, self.sampler.buckets[-1])
        return stack([example], 1).replace(index=np.zeros(1, np.int32))

    def _example(self, step: int, place: int, padded: int = 0) -> Batch:
        slots, frames = self.sampler.step(step)
        summary, window = slots[place].summary, slots[place].window
        rng = np.random.default_rng([self.sampler.seed, 2, step * len(slots) + place])
        question, labels = self._task.read_labelled(self.split, summary, window)
        return self._task.model.example(question, labels, rng, padded or frames, self.tokens)
