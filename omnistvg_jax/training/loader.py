"""Reads, decodes and augments training batches ahead of the trainer, with Grain."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Generator
from typing import Any

import grain
import jax
import numpy as np

from omnistvg_jax.core import storage, user_code
from omnistvg_jax.core.arrays import Batch, stack
from omnistvg_jax.core.batch_stages import Stage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.row_cache import CachedRows
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.batch_sampler import BatchSampler, OrderedSampler

_MAX_THREADS, _BYTES_PER_THREAD = 32, 2**18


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
        rows: Any = split.records if sampler else CachedRows(split.records)
        self._cached = dataclasses.replace(split, records=rows)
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
        threads, rows = self._threads, indices.shape[1]
        size = -(-rows // threads)  # Each thread reads this many rows of a microbatch at a time.
        tasks = -(-rows // size)
        unfinished: dict[int, _Microbatch] = {}

        @functools.lru_cache(4)
        def lengths(step: int) -> np.ndarray:
            frames = self.sampler.microbatch_frames(step, len(indices))
            return np.maximum(frames, self.sampler.draws(step)[pad_with].frames)

        def read(position: int) -> int:
            number, task = divmod(position, tasks)
            step, part = divmod(number, len(indices))
            microbatch = unfinished.setdefault(number, _Microbatch(rows))
            frames = int(lengths(step)[part])
            for row in range(rows)[task * size : (task + 1) * size]:
                index = indices[part, row]
                example = self.example(step, int(index) if index >= 0 else pad_with, frames)
                microbatch.set(row, example.replace(index=index))
            return number

        positions = grain.MapDataset.range(*(step * len(indices) * tasks for step in (first, end)))
        options = grain.ReadOptions(threads, prefetch_buffer_size=threads)
        numbers = positions.map(read).to_iter_dataset(options)
        batches = numbers.batch(tasks, batch_fn=lambda same: unfinished.pop(same[0]).batch)
        prefetched = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=2)
        with contextlib.closing(iter(prefetched)) as iterator:
            yield from iterator

    @functools.cached_property
    def _threads(self) -> int:
        """Only decoding, copying and waiting for a bucket free Python's lock for other threads."""
        most = min(os.cpu_count() or 1, _MAX_THREADS)
        if storage.is_remote(self.split.annotation_path):
            return most
        size = sum(x.nbytes for x in jax.tree.leaves(self.longest()))
        return min(max(size // _BYTES_PER_THREAD, 2), most)

    def longest(self) -> Batch:
        """Returns a batch of one video, padded to the longest bucket."""
        return stack([self.example(self.sampler.first_step, 0, self.sampler.buckets[-1])], 1)

    def example(self, step: int, index: int, frames: int) -> Batch:
        """Returns one video of a step, padded to `frames` and without a batch axis."""
        crop = (draw := self.sampler.draws(step)[index]).crop
        rng = np.random.default_rng([self.sampler.seed, 2, draw.position])
        sample, labels = self._task.read_labelled(self._cached, crop.summary, crop.window)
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


class _Microbatch:
    """Arrays that the reading threads fill. One thread could not stack a host's videos in time."""

    batch: Batch

    def __init__(self, rows: int) -> None:
        self._rows, self._lock = rows, threading.Lock()
        self._arrays: list[np.ndarray] = []

    def set(self, row: int, example: Batch) -> None:
        leaves, structure = jax.tree.flatten(example)
        with self._lock:
            if not self._arrays:
                self._arrays = [np.empty((self._rows, *x.shape), x.dtype) for x in leaves]
                self.batch = jax.tree.unflatten(structure, self._arrays)
        for array, leaf in zip(self._arrays, leaves, strict=True):
            if leaf.shape != array.shape[1:]:
                raise UserError(
                    "The model's `example` must pad all videos of a batch to the same shapes, but "
                    f"it gave both {array.shape[1:]} and {leaf.shape}."
                )
            np.copyto(array[row, ...], leaf)


def _shapes(example: Any) -> dict[str, str]:
    leaves = ((path, np.asarray(x)) for path, x in jax.tree.leaves_with_path(example))
    return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}
