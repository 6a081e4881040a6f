"""Which videos, cut how, make each training step: a pure function of the seed and the step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.records import RecordSummary

# Steps whose videos are grouped by length together.
_POOL_STEPS = 64


@dataclasses.dataclass(frozen=True)
class TemporalCrop:
    summary: RecordSummary
    window: slice  # The sampled frames that are kept.

    @property
    def length(self) -> int:
        return self.window.stop - self.window.start

    def widened(self, frames: int) -> "TemporalCrop":
        """Takes back cropped frames, from both ends, until there are `frames` or none is left."""
        whole = self.summary.length
        length = min(frames, whole)
        start = min(max(self.window.start - (length - self.length) // 2, 0), whole - length)
        return TemporalCrop(self.summary, slice(start, start + length))


class BatchSampler:
    """Runs through one shuffle of the videos after another, so that every batch is full."""

    def __init__(
        self,
        summaries: Sequence[RecordSummary],
        draw_window: Callable[[RecordSummary, np.random.Generator], slice],
        *,
        batch_size: int,
        num_buckets: int,
        fill_buckets: bool,
        seed: int,
    ) -> None:
        self.batch_size, self.seed, self._fill_buckets = batch_size, seed, fill_buckets
        self._summaries, self._draw_window = summaries, draw_window
        self._pool_steps = min(_POOL_STEPS, max(len(summaries) // batch_size, 1))
        self._epoch = functools.lru_cache(2)(self._draw_epoch)
        self._pool = functools.lru_cache(2)(self._draw_pool)
        longest = max(summary.length for summary in summaries)
        self.buckets = buckets.optimal_lengths(
            [longest, *(s.length for s in self._epoch(0))], num_buckets
        )

    def step(self, step: int) -> tuple[list[TemporalCrop], int]:
        """Returns the step's videos and the length to which they are padded."""
        pool, index = divmod(step, self._pool_steps)
        slots = self._pool(pool)[index]
        frames = self._bucket(slots[-1])
        return [slot.widened(frames) for slot in slots] if self._fill_buckets else slots, frames

    def padding_share(self) -> float:
        """Returns the share of the first epoch's frames that are padding."""
        steps = [self.step(step) for step in range(-(-len(self._summaries) // self.batch_size))]
        real = sum(slot.length for slots, _ in steps for slot in slots)
        return 1 - real / (self.batch_size * sum(frames for _, frames in steps))

    def _bucket(self, slot: TemporalCrop) -> int:
        return buckets.padded_length(slot.length, self.buckets)

    def _draw_epoch(self, epoch: int) -> list[TemporalCrop]:
        rng = np.random.default_rng([self.seed, 0, epoch])
        shuffled = (self._summaries[index] for index in rng.permutation(len(self._summaries)))
        return [TemporalCrop(summary, self._draw_window(summary, rng)) for summary in shuffled]

    def _draw_pool(self, pool: int) -> list[list[TemporalCrop]]:
        size = self._pool_steps * self.batch_size
        places = (divmod(n, len(self._summaries)) for n in range(pool * size, (pool + 1) * size))
        slots = sorted((self._epoch(epoch)[index] for epoch, index in places), key=self._bucket)
        order = np.random.default_rng([self.seed, 1, pool]).permutation(self._pool_steps)
        return [slots[n * self.batch_size : (n + 1) * self.batch_size] for n in order]
