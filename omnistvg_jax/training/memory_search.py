"""Chooses the fields that are "auto": the fastest setting whose step fits each device's memory.

Sharding the parameters costs some traffic, and recomputing costs a third more arithmetic, so they
are tried in that order, and only if a device cannot hold one video without. The microbatches are
then made as large as they can be. The search compiles at most seven programs, and most often
one or two.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection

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
_MOST_SHARDS = 8  # More would save little, and reach beyond a host.
_MOST_KEPT = 4  # A compiled step holds less than one in so many of its intermediates.
_CORRECTIONS = 2
_MARGIN = 0.97  # Real sentences may be longer than the random ones on which advice is tried.


class MemorySearch:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        target: Hardware,
        automatic: Collection[str],
        frames: int,
        example: Batch | None = None,
    ) -> None:
        """`example` is a batch of that many `frames`. A random one stands in for it."""
        config = model.config
        self._model, self._optimizer, self._target = model, optimizer, target
        self._automatic, self._given = set(automatic), MemoryStrategy.from_config(config)
        self._frames, self._examples = frames, {frames: example} if example else {}
        self._per_device = -(-optimizer.batch_size // len(target.devices))
        self._programs: dict[tuple[MemoryStrategy, int], StepCandidate] = {}
        self.capacity = min(
            hosts.gather(round(config.parallel.memory_gib * 2**30) or target.capacity)
        )
        self._ample = round(self.capacity * (1 if config.parallel.memory_gib else target.ample))
        self.measured: dict[str, int] = {}  # Bytes, by the setting and the frames.
        self.on_measuring: Callable[[], None] = lambda: None

    def candidate(self, setting: MemoryStrategy, frames: int | None = None) -> StepCandidate:
        frames = frames or self._frames
        if (setting, frames) not in self._programs:
            arguments = self._model, self._optimizer, self._target, setting, self._example(frames)
            self._programs[setting, frames] = StepCandidate(*arguments)
        return self._programs[setting, frames]

    def required_bytes(self, setting: MemoryStrategy, frames: int | None = None) -> int:
        frames = frames or self._frames
        if (name := f"{setting}, {frames} frames") not in self.measured:
            _log.info("Compiling the step for %s, to see whether it fits.", name)
            with hosts.synchronized():
                needed = self.candidate(setting, frames).required_bytes()
            self.measured[name] = max(hosts.gather(needed))
            self.on_measuring()
        return self.measured[name]

    def fits(self, setting: MemoryStrategy) -> bool:
        return self.required_bytes(setting) <= self.capacity

    def best(self) -> MemoryStrategy:
        """Returns the fastest setting that fits or, if none does, the one that needs least."""
        whole, leanest = self._given, self._with_videos(self._given, 1)
        if (
            leanest != whole
            and self._is_worth_trying(whole)
            and self.required_bytes(whole) <= self._ample
        ):
            return whole
        for remat in (False, True) if "model.remat" in self._automatic else (whole.remat,):
            plain = dataclasses.replace(leanest, remat=remat)
            if self.fits(plain):
                return self._enlarged(plain)
            sharded = self._sharded(plain)
            saved = self.candidate(plain).resident_bytes - self.candidate(sharded).resident_bytes
            if self.required_bytes(plain) - saved <= self.capacity and self.fits(sharded):
                return self._enlarged(sharded)
        return sharded

    def advice(self, leanest: MemoryStrategy) -> str:
        """Says what would fit, when that setting does not. It compiles at most three more."""
        frames, needed = self._frames, self.required_bytes(leanest)
        said = (
            f"The training step does not fit: with {leanest} and {frames} frames, each device "
            f"needs {needed / 2**30:.3g} GiB and has {self.capacity / 2**30:.3g}."
        )
        known = [(0, self.candidate(leanest).resident_bytes), (frames, needed)]
        for attempt in range(3 if known[0][1] < self.capacity and frames > 2 else 0):
            reached = _reach(known[-2:], self.capacity) * (_MARGIN - 0.1 * attempt)
            frames = max(min(int(reached), frames - 1), 2)
            known.append((frames, self.required_bytes(leanest, frames)))
            if known[-1][1] <= self.capacity:
                return f"{said} It fits with --config.data.max_frames={frames}."
        return f"{said} Even {frames} frames are too many: use larger devices or a smaller model."

    def identity(self) -> dict[str, object]:
        """Returns all that the measurements depend on."""
        config, devices = self._model.config, self._target.devices
        shapes = [x.shape[1:] for x in jax.tree.leaves(self._example(self._frames))]
        fields = config.model, config.loss, config.matcher, config.parallel.mode, config.options
        others = config.optimizer.frozen, self._optimizer.batch_size, shapes
        return {
            "devices": f"{len(devices)} x {devices[0].device_kind}",
            "capacity_bytes": self.capacity,
            "jax": jax.__version__,
            "step": storage.digest(repr((fields, others))),
        }

    def _example(self, frames: int) -> Batch:
        if frames not in self._examples:
            self._examples[frames] = fake_batch(self._model, np.random.default_rng(0), 1, frames)
        return self._examples[frames]

    def _is_worth_trying(self, setting: MemoryStrategy) -> bool:
        """Tells, by tracing alone, that it probably fits."""
        if self.measured:  # An earlier search has answered that.
            return f"{setting}, {self._frames} frames" in self.measured
        return self.candidate(setting).intermediates() <= _MOST_KEPT * self._ample

    def _with_videos(self, setting: MemoryStrategy, most: int) -> MemoryStrategy:
        """Returns the setting with at most so many videos on a device, if that is left to us."""
        if "train.accumulate" not in self._automatic:
            return setting
        return dataclasses.replace(setting, accumulate=-(-self._per_device // max(most, 1)))

    def _sharded(self, setting: MemoryStrategy) -> MemoryStrategy:
        if "parallel.fsdp" not in self._automatic or self._model.config.parallel.mode == "pmap":
            return setting
        ways = (n for n in range(_MOST_SHARDS, 0, -1) if len(self._target.devices) % n == 0)
        return dataclasses.replace(setting, fsdp=next(ways))

    def _enlarged(self, best: MemoryStrategy) -> MemoryStrategy:
        """Memory grows about evenly with the videos, so each measurement corrects a line."""
        one = self.candidate(best).videos_per_device, self.required_bytes(best)
        other = 0, self.candidate(best).resident_bytes
        for _ in range(_CORRECTIONS):
            larger = self._with_videos(best, int(_reach([one, other], self._ample)))
            if larger.accumulate >= best.accumulate:
                break
            other = self.candidate(larger).videos_per_device, self.required_bytes(larger)
            best = larger if self.required_bytes(larger) <= self._ample else best
        return best


def choose(search: MemorySearch, record: storage.Path, writes: bool) -> StepCandidate:
    """Searches, or repeats the search from the measurements in `record`, and says the result."""
    identity = search.identity()
    stored = storage.read_object(record, FORMAT_VERSION) if record.exists() else {}
    known = stored.get("measured", {}) if stored.get("for") == identity else {}
    search.measured = dict(max(hosts.gather(known), key=len))

    def write(**chosen: object) -> None:
        content = {"format_version": FORMAT_VERSION, "for": identity, "measured": search.measured}
        with hosts.synchronized():
            if writes:
                storage.write_json(record, content | chosen)

    search.on_measuring = write
    if not search.fits(best := search.best()):
        raise UserError(search.advice(best))
    write(chosen=dataclasses.asdict(best))
    sizes = search.required_bytes(best) / 2**30, search.capacity / 2**30
    _log.info("Chose %s, which needs %.3g of each device's %.3g GiB.", best, *sizes)
    return search.candidate(best)


def _reach(known: list[tuple[int, int]], capacity: int) -> float:
    """Returns where the line through two (amount, bytes) meets the capacity."""
    (first, low), (second, high) = sorted(known)
    return first + (capacity - low) * (second - first) / max(high - low, 1)
