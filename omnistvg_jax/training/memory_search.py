"""Fills the config fields that are "auto" with the fastest strategy that fits the devices' memory.

Sharding the parameters costs some communication, and rematerialisation a third more arithmetic.
We try them in that order, and only if one video does not fit on a device without them. We then
make the microbatches as large as possible. This takes one or two compilations, and at most seven.
"""

import dataclasses
import logging
from collections.abc import Collection

import jax
import numpy as np

from omnistvg_jax.core import hosts, storage
from omnistvg_jax.core.arrays import Batch
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.base import Model, fake_batch
from omnistvg_jax.training.memory import Hardware, MemoryStrategy, StepCandidate
from omnistvg_jax.training.optimizer import Optimizer

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)
_MAX_SHARDS = 8  # More would save little, and would span several hosts.
_TRACED_TO_PEAK = 4  # A step's arrays add up to at least this many times its peak memory.
_GROWTH_ATTEMPTS = 2
_ADVICE_MARGIN = 0.97  # Real sentences may be longer than those of the fake batch.


class MemorySearch:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        hardware: Hardware,
        auto_fields: Collection[str],
        frames: int,
        example: Batch | None = None,
        min_accumulate: int = 1,
    ) -> None:
        """`example` is a batch with that many `frames`. The default is a fake one.

        `train.accumulate=auto` becomes at least `min_accumulate`, even if fewer microbatches fit.
        """
        self._model, self._optimizer, self._hardware = model, optimizer, hardware
        self._auto_fields, self._frames, self._min_accumulate = auto_fields, frames, min_accumulate
        self._examples = {frames: example} if example else {}
        self._candidates: dict[tuple[MemoryStrategy, int], StepCandidate] = {}
        self._measured: dict[str, int] = {}  # The bytes for each strategy and number of frames.
        limit = round(model.config.parallel.memory_gib * 2**30)
        self.capacity = min(hosts.gather(limit or hardware.capacity))
        self._target = round(self.capacity * (1 if limit else hardware.target_fraction))

    def choose(self, path: storage.Path, is_writer: bool) -> MemoryStrategy:
        """Returns `best`, or refuses if it does not fit. The measurements are cached in `path`."""
        key = self._cache_key()
        stored = storage.read_object(path, FORMAT_VERSION) if path.exists() else {}
        measured = stored.get("measured", {}) if stored.get("for") == key else {}
        self._measured = dict(max(hosts.gather(measured), key=len))
        first = self.candidate(self._fastest())
        if not self._measured:
            _ = first.traced  # The two programs then compile at once, with Python idle.
            first.step.start_compiling_update()
        best = self.best()
        refusal = "" if self.fits(best) else self.advice(best)
        with hosts.synchronized():
            if is_writer:
                content = {"format_version": FORMAT_VERSION, "for": key, "measured": self._measured}
                storage.write_json(path, content | ({} if refusal else {"chosen": vars(best)}))
            if refusal:
                raise UserError(refusal)
        gib = self.required_bytes(best) / 2**30, self.capacity / 2**30
        _log.info("Chose %s, which needs %.3g of each device's %.3g GiB.", best, *gib)
        self.candidate(best).step.start_compiling_update(first.step)
        return best

    def best(self) -> MemoryStrategy:
        """Returns the fastest strategy that fits or, if none does, the one that needs least."""
        fastest = self._fastest()
        one_video = self._with_videos(fastest, 1)
        is_promising = one_video != fastest and self._may_fit(fastest)
        if is_promising and self.required_bytes(fastest) <= self._target:
            return fastest
        for remat in (False, True) if "model.remat" in self._auto_fields else (fastest.remat,):
            plain = dataclasses.replace(one_video, remat=remat)
            if self.fits(plain):
                return self._grow(plain)
            sharded = self._sharded(plain)
            saving = self.candidate(plain).resident_bytes - self.candidate(sharded).resident_bytes
            if self.required_bytes(plain) - saving <= self.capacity and self.fits(sharded):
                return self._grow(sharded)
        return sharded

    def advice(self, strategy: MemoryStrategy) -> str:
        """Says how many frames would fit with a strategy that does not. Compiles up to 3 times."""
        frames, required = self._frames, self.required_bytes(strategy)
        problem = (
            f"The training step does not fit: with {strategy} and {frames} frames, each device "
            f"needs {required / 2**30:.3g} GiB and has {self.capacity / 2**30:.3g}."
        )
        points = [(0, self.candidate(strategy).resident_bytes), (frames, required)]
        for attempt in range(3 if points[0][1] < self.capacity and frames > 2 else 0):
            estimate = _extrapolate(points[-2:], self.capacity) * (_ADVICE_MARGIN - 0.1 * attempt)
            frames = max(min(int(estimate), frames - 1), 2)
            points.append((frames, self.required_bytes(strategy, frames)))
            if points[-1][1] <= self.capacity:
                return f"{problem} It fits with --config.data.max_frames={frames}."
        return f"{problem} Even {frames} frames are too many: use a larger device or smaller model."

    def candidate(self, strategy: MemoryStrategy, frames: int | None = None) -> StepCandidate:
        if (key := (strategy, frames or self._frames)) not in self._candidates:
            arguments = self._optimizer, self._hardware, strategy, self._example(key[1])
            self._candidates[key] = StepCandidate(self._model, *arguments)
        return self._candidates[key]

    def required_bytes(self, strategy: MemoryStrategy, frames: int | None = None) -> int:
        if (name := f"{strategy}, {frames or self._frames} frames") not in self._measured:
            _log.info("Compiling the step for %s, to see whether it fits.", name)
            with hosts.synchronized():
                required = self.candidate(strategy, frames).required_bytes()
            self._measured[name] = max(hosts.gather(required))
        return self._measured[name]

    def fits(self, strategy: MemoryStrategy) -> bool:
        return self.required_bytes(strategy) <= self.capacity

    def _fastest(self) -> MemoryStrategy:
        configured = MemoryStrategy.from_config(self._model.config)
        return self._with_videos(configured, self._optimizer.batch_size)

    def _cache_key(self) -> dict[str, object]:
        """Returns everything that the measurements depend on."""
        config, devices = self._model.config, self._hardware.devices
        shapes = [x.shape[1:] for x in jax.tree.leaves(self._example(self._frames))]
        fields = config.model, config.loss, config.matcher, config.parallel.mode, config.options
        sizes = (
            config.optimizer.frozen,
            self._optimizer.batch_size,
            shapes,
            sorted(config.code.items()),
        )
        return {
            "devices": f"{len(devices)} x {devices[0].device_kind}",
            "capacity_bytes": self.capacity,
            "jax": jax.__version__,
            "step": storage.digest(repr((fields, sizes))),
        }

    def _example(self, frames: int) -> Batch:
        if frames not in self._examples:
            self._examples[frames] = fake_batch(self._model, np.random.default_rng(0), 1, frames)
        return self._examples[frames]

    def _may_fit(self, strategy: MemoryStrategy) -> bool:
        """Tells, by tracing alone, whether the strategy is worth compiling."""
        if self._measured:  # An earlier search has decided that already.
            return f"{strategy}, {self._frames} frames" in self._measured
        return self.candidate(strategy).traced_bytes() <= _TRACED_TO_PEAK * self._target

    def _with_videos(self, strategy: MemoryStrategy, videos: int) -> MemoryStrategy:
        """If `train.accumulate` is "auto", limits a microbatch to so many videos on each device."""
        if "train.accumulate" not in self._auto_fields:
            return strategy
        accumulate = -(-self._optimizer.batch_size // len(self._hardware.devices) // max(videos, 1))
        return dataclasses.replace(strategy, accumulate=max(accumulate, self._min_accumulate))

    def _sharded(self, strategy: MemoryStrategy) -> MemoryStrategy:
        if "parallel.fsdp" not in self._auto_fields or self._model.config.parallel.mode == "pmap":
            return strategy
        divisors = (n for n in range(1, _MAX_SHARDS + 1) if len(self._hardware.devices) % n == 0)
        return dataclasses.replace(strategy, fsdp=max(divisors))

    def _grow(self, best: MemoryStrategy) -> MemoryStrategy:
        """Enlarges the microbatches. Memory is about linear in their size, so we fit a line."""
        first = self.candidate(best).videos_per_device, self.required_bytes(best)
        second = 0, self.candidate(best).resident_bytes
        for _ in range(_GROWTH_ATTEMPTS):
            larger = self._with_videos(best, int(_extrapolate([first, second], self._target)))
            if larger.accumulate >= best.accumulate:
                break
            second = self.candidate(larger).videos_per_device, self.required_bytes(larger)
            best = larger if self.required_bytes(larger) <= self._target else best
        return best


def _extrapolate(points: list[tuple[int, int]], capacity: int) -> float:
    """Returns the size at which the line through two (size, bytes) points reaches the capacity."""
    (small, low), (large, high) = sorted(points)
    return small + (capacity - low) * (large - small) / max(high - low, 1)
