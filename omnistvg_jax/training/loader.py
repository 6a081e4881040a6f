"""Training batches, read and decoded ahead of the trainer by Grain."""

import os
from collections.abc import Generator

import grain
import jax
import numpy as np

from omnistvg_jax.core.arrays import Batch, stack
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.schedule import Schedule


class Loader:
    def __init__(self, task: Task, split: Split) -> None:
        self._task, self.split, config = task, split, task.config
        self._tokens = buckets.rounded(task.model.accept(split))
        self.schedule = Schedule(
            split.summaries,
            task.draw_window,
            batch_size=config.train.batch_size,
            num_buckets=config.data.buckets,
            fill_buckets=config.data.fill_buckets,
            seed=config.seed,
        )

    def videos_of(self, step: int) -> list[str]:
        return [slot.summary.key for slot in self.schedule.step(step)[0]]

    def batches(
        self, first: int, end: int, places: np.ndarray
    ) -> Generator[list[Batch], None, None]:
        """Yields the parts of each step of `[first, end)`, reading only the videos in `places`.

        Args:
            places: [parts, rows] places in the step's batch; -1, which comes last, is padding.
        """
        wanted = places[places >= 0].tolist() or [0]  # Even padding needs the step's shapes.
        threads = min(os.cpu_count() or 1, 32)

        def read(number: int) -> Batch:
            step, index = divmod(number, len(wanted))
            return self._example(step, wanted[index])

        def collate(examples: list[Batch]) -> list[Batch]:
            by_place = dict(zip(wanted, examples, strict=True))
            parts = [[by_place[place] for place in part[part >= 0]] for part in places]
            return [
                stack(part or [jax.tree.map(np.zeros_like, examples[0])], len(own)).replace(
                    place=own
                )
                for part, own in zip(parts, places, strict=True)
            ]

        examples = grain.MapDataset.range(first * len(wanted), end * len(wanted)).map(read)
        options = grain.ReadOptions(threads, prefetch_buffer_size=max(len(wanted), threads))
        batches = examples.to_iter_dataset(options).batch(len(wanted), batch_fn=collate)
        iterator = iter(
            grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        )
        try:
            yield from iterator
        finally:
            iterator.close()

    def _example(self, step: int, place: int) -> Batch:
        slots, frames = self.schedule.step(step)
        summary, window = slots[place].summary, slots[place].window
        rng = np.random.default_rng([self.schedule.seed, 2, step * len(slots) + place])
        question, labels = self._task.labelled(self.split, summary, window)
        return self._task.model.example(question, labels, rng, frames, self._tokens)
