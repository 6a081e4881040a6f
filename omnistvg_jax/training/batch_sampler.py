"""Chooses each step's videos and temporal crops, as a pure function of the seed and the step."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from omnistvg_jax.core.batch_stages import Stage
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.records import RecordSummary

_POOL_GROUPS = 64  # The videos of this many groups are sorted by length, so that groups pad little.
_MAX_MICROBATCHES = 8  # A batch is split into no more than this for the sake of its padding alone.


@dataclasses.dataclass(frozen=True)
class TemporalCrop:
    summary: RecordSummary
    window: slice  # The sampled frames that are kept.

    @property
    def length(self) -> int:
        return self.window.stop - self.window.start

    def widened(self, frames: int) -> "TemporalCrop":
        """Extends the crop at both ends to `frames`, or to the whole video if that is shorter."""
        total = self.summary.length
        length = min(frames, total)
        start = min(max(self.window.start - (length - self.length) // 2, 0), total - length)
        return TemporalCrop(self.summary, slice(start, start + length))


@dataclasses.dataclass(frozen=True)
class Draw:
    """One video of a step."""

    crop: TemporalCrop
    frames: int  # The bucket of its group's longest video.
    position: int  # Its place among all videos of the run, which seeds its augmentation.


class Sampler(abc.ABC):
    batch_size: int
    buckets: list[int]
    seed: int
    first_step = 0

    @abc.abstractmethod
    def draws(self, step: int) -> Sequence[Draw]:
        """Returns the step's videos, in increasing order of their `frames`."""

    def step(self, step: int) -> tuple[list[TemporalCrop], int]:
        """Returns the step's crops, and the number of frames to which the longest is padded."""
        draws = self.draws(step)
        return [draw.crop for draw in draws], draws[-1].frames

    def microbatch_frames(self, step: int, accumulate: int) -> list[int]:
        """Returns the padded length of each microbatch, which is the same on every host."""
        draws = self.draws(step)
        ends = np.cumsum(_microbatch_sizes(self.batch_size, accumulate)).clip(max=len(draws))
        return [draws[end - 1].frames for end in ends]

    def padded_frames(self, step: int, accumulate: int) -> np.ndarray:
        """Returns [batch]: the padded length of each video."""
        sizes = _microbatch_sizes(self.batch_size, accumulate)
        return np.repeat(self.microbatch_frames(step, accumulate), sizes)


class BatchSampler(Sampler):
    """Concatenates shuffled epochs, and cuts them into groups of videos of similar length.

    A batch is the next `batch_size` videos of those groups. Every batch size from `group_size` up
    therefore sees the same videos in the same order, with the same crops, and a larger batch mixes
    more lengths. With `group_size=0`, or a smaller batch, each batch is one group.
    """

    def __init__(
        self,
        summaries: Sequence[RecordSummary],
        sample_window: Callable[[RecordSummary, np.random.Generator], slice],
        *,
        batch_size: int,
        num_buckets: int,
        fill_buckets: bool,
        seed: int,
        group_size: int = 0,
        stage: Stage | None = None,
    ) -> None:
        """If the batch grows, `batch_size` is its first size. The steps must be of `stage`."""
        self._stage = stage or Stage(batch_size)
        self.first_step = self._stage.first_step
        self.batch_size, self.seed, self._fill_buckets = self._stage.batch_size, seed, fill_buckets
        self._summaries, self._sample_window = summaries, sample_window
        self._group_size = min(group_size or batch_size, batch_size)
        self._pool_groups = min(_POOL_GROUPS, max(len(summaries) // self._group_size, 1))
        self._epoch = functools.lru_cache(2)(self._sample_epoch)
        self._pool = functools.lru_cache(4)(self._sample_pool)
        self._step = functools.lru_cache(16)(self._sample_step)
        lengths = [max(s.length for s in summaries), *(crop.length for crop in self._epoch(0))]
        self.buckets = buckets.optimal_lengths(lengths, num_buckets)

    def draws(self, step: int) -> Sequence[Draw]:
        return self._step(step)

    @property
    def mixes_lengths(self) -> bool:
        return self.batch_size > self._group_size and len(self.buckets) > 1

    def min_microbatches(self, devices: int) -> int:
        """Returns a number of microbatches that pads little, and leaves each device a group."""
        groups_per_device = self.batch_size // (self._group_size * devices)
        return min(max(groups_per_device, 1), _MAX_MICROBATCHES) if self.mixes_lengths else 1

    def padding_share(self, accumulate: int = 1) -> float:
        """Returns the fraction of the frames that are padding, over one epoch."""
        count = -(-len(self._summaries) // self.batch_size)
        steps = range(self.first_step, self.first_step + count)
        real = sum(draw.crop.length for step in steps for draw in self.draws(step))
        return 1 - real / sum(int(self.padded_frames(step, accumulate).sum()) for step in steps)

    def _bucket(self, crop: TemporalCrop) -> int:
        return buckets.padded_length(crop.length, self.buckets)

    def _sample_epoch(self, epoch: int) -> list[TemporalCrop]:
        rng = np.random.default_rng([self.seed, 0, epoch])
        shuffled = (self._summaries[index] for index in rng.permutation(len(self._summaries)))
        return [TemporalCrop(summary, self._sample_window(summary, rng)) for summary in shuffled]

    def _sample_pool(self, pool: int) -> list[Draw]:
        size = self._pool_groups * self._group_size
        indices = (divmod(n, len(self._summaries)) for n in range(pool * size, (pool + 1) * size))
        crops = sorted((self._epoch(epoch)[index] for epoch, index in indices), key=self._bucket)
        draws: list[Draw] = []
        for n in np.random.default_rng([self.seed, 1, pool]).permutation(self._pool_groups):
            group = crops[n * self._group_size : (n + 1) * self._group_size]
            frames = self._bucket(group[-1])
            for crop in group:
                filled = crop.widened(frames) if self._fill_buckets else crop
                draws.append(Draw(filled, frames, pool * size + len(draws)))
        return draws

    def _sample_step(self, step: int) -> list[Draw]:
        positions = range(self._stage.examples_after(step), self._stage.examples_after(step + 1))
        indices = (divmod(n, self._pool_groups * self._group_size) for n in positions)
        return sorted((self._pool(pool)[index] for pool, index in indices), key=lambda x: x.frames)


class OrderedSampler(Sampler):
    """Takes each whole video once, shortest first. The last step may have fewer videos."""

    def __init__(
        self, summaries: Sequence[RecordSummary], batch_size: int, num_buckets: int
    ) -> None:
        self.batch_size, self.seed = batch_size, 0
        self.buckets = buckets.optimal_lengths([s.length for s in summaries], num_buckets)
        ordered = sorted(summaries, key=lambda summary: summary.length)
        self._draws = [
            Draw(
                TemporalCrop(s, slice(0, s.length)),
                buckets.padded_length(s.length, self.buckets),
                n,
            )
            for n, s in enumerate(ordered)
        ]

    def draws(self, step: int) -> Sequence[Draw]:
        return self._draws[step * self.batch_size : (step + 1) * self.batch_size]


def _microbatch_sizes(batch_size: int, accumulate: int) -> np.ndarray:
    """Divides the batch as `Devices.batch_indices` does."""
    return batch_size // accumulate + (np.arange(accumulate) < batch_size % accumulate)
