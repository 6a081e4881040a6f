"""Times training on more and more of the devices at hand, with the config's own data."""

import contextlib
import dataclasses
import itertools
import logging
import pathlib
import statistics
import tempfile
import time
from collections.abc import Collection, Iterator
from typing import Any

import jax
from etils import epath

from omnistvg_jax.benchmark import kernels, pipeline, profiling
from omnistvg_jax.benchmark.throughput_model import StepCosts, Traffic
from omnistvg_jax.core import disks, hosts, storage
from omnistvg_jax.core.arrays import Batch
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.checkpoints import CheckpointWriter
from omnistvg_jax.ops import matching
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training import state as states
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.memory import Hardware, MemoryStrategy
from omnistvg_jax.training.memory_search import MemorySearch
from omnistvg_jax.training.optimizer import Optimizer

_log = logging.getLogger(__name__)
_WARM_STEPS = 4  # After these, the loader's buffers hold only what it made in time.
_TIMED_STEPS = 10
_TRACED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Timing:
    devices: int
    batch_size: int
    seconds: float  # Of a step that waits for the loader.
    shares: dict[str, float]  # Of that time, in "input", "matching" and "collectives".
    traffic: Traffic


@dataclasses.dataclass(frozen=True)
class Throughput:
    device_kind: str
    is_simulated: bool
    strong: list[Timing]  # With the config's batch size.
    weak: list[Timing]  # With as many examples on each device as all devices get from that batch.
    costs: StepCosts


def measure(task: Task, auto_fields: Collection[str], folder: storage.Path) -> Throughput:
    """`folder` is on the disk whose checkpoints are timed."""
    config, counts = task.config, _device_counts()
    if config.parallel.mode != "jit" or config.parallel.fsdp > counts[0]:
        raise UserError("--throughput needs parallel.mode=jit and parallel.fsdp=auto.")
    with hosts.synchronized():
        split = sources.open_train_and_val(task.data())["train"]
    task, size = task.fitted(split), config.train.batch_size
    examples = -(-size // counts[-1])
    strong, weak = [(n, size) for n in counts], [(n, n * examples) for n in counts]
    timings = {}
    for count, batch_size in dict.fromkeys([*strong, *weak]):
        _log.info("Timing a batch of %d on %d of the devices.", batch_size, count)
        trial = _Trial(_with_batch_size(task, batch_size), split, count, auto_fields)
        timings[count, batch_size] = trial.measure()
        if (count, batch_size) == weak[-1]:
            blocked, written = trial.time_checkpoint(folder / ".checkpoint_timing")
        del trial  # Frees the devices for the next one.
    first = timings[weak[0]]
    costs = StepCosts(
        examples=examples,
        step_seconds=first.seconds * (1 - first.shares["input"]),
        host_matching_seconds=first.seconds * first.shares["matching"] * (config.matcher == "host"),
        loading_seconds=1 / pipeline.measure(task)["samples_per_s"],
        save_blocks_seconds=blocked,
        save_seconds=written,
        checkpoint_steps=config.train.checkpoint_every,
        checkpoint_examples=config.train.checkpoint_examples,
        may_skip_saves=config.train.may_skip_saves,
        traffic={key[0]: timings[key].traffic for key in weak if key[0] > 1},
    )
    device = jax.devices()[0]
    is_simulated = device.platform == "cpu" and jax.local_device_count() > 1
    strong_timings, weak_timings = ([timings[key] for key in keys] for keys in (strong, weak))
    return Throughput(device.device_kind, is_simulated, strong_timings, weak_timings, costs)


def _device_counts() -> list[int]:
    """Every host takes part, with a doubling number of its devices."""
    local = jax.local_device_count()
    each = sorted({*(2**power for power in range(local.bit_length())), local})
    return [count * jax.process_count() for count in each]


def _with_batch_size(task: Task, size: int) -> Task:
    train, accumulate = task.config.train, min(task.config.train.accumulate, size)
    train = dataclasses.replace(train, batch_size=size, accumulate=accumulate, double_batch_at=())
    config = dataclasses.replace(task.config, train=train)
    return type(task)(dataclasses.replace(task.model, config=config))


class _Trial:
    """The training step for one batch size on some of the devices, from random weights."""

    def __init__(self, task: Task, split: Split, count: int, auto_fields: Collection[str]) -> None:
        config, self._loader = task.config, Loader(task, split)
        sampler, each = self._loader.sampler, count // jax.process_count()
        used = [d for host in range(jax.process_count()) for d in jax.local_devices(host)[:each]]
        matcher = jax.named_scope("matching")(matching.MATCHERS[config.matcher])
        hardware = dataclasses.replace(Hardware.detect(), devices=used, matcher=matcher)
        steps = config.train.count_steps(len(split.summaries))
        optimizer = Optimizer.from_recipe(config, steps, sampler.batch_size)
        sizes = sampler.buckets[-1], self._loader.longest(), sampler.min_microbatches(count)
        search = MemorySearch(task.model, optimizer, hardware, auto_fields, *sizes)
        strategy = search.best() if auto_fields else MemoryStrategy.from_config(config)
        if not search.fits(strategy):
            raise UserError(search.advice(strategy))
        self._candidate, self._size = search.candidate(strategy), sampler.batch_size
        self._indices = self._candidate.devices.local_indices(self._size, strategy.accumulate)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            params = task.model.init(config.seed)
        trained, self._frozen = states.split_frozen(self._candidate.devices.put(params), task.model)
        self._state = states.start(trained, optimizer, self._candidate.devices)

    def measure(self) -> Timing:
        """Runs the same steps with and without the loader. The difference is the input's share."""
        candidate, last = self._candidate, _WARM_STEPS + _TIMED_STEPS

        def loaded(first: int, end: int) -> Any:
            return contextlib.closing(self._loader.batches(first, end, self._indices))

        without_input = []
        for step in range(last):
            with loaded(step, step + 1) as batches:
                ready = jax.block_until_ready(list(map(candidate.step.put, batches)))
            if step in (0, _WARM_STEPS) or len(self._loader.sampler.buckets) > 1:
                self._time_step(iter(ready))  # It may have to compile.
            without_input.append(self._time_step(iter(ready)))
        with loaded(0, 2 * last) as batches:  # The loader works ahead to the end of the timing.
            on_devices = map(candidate.step.put, batches)
            with_input = [self._time_step(on_devices) for _ in range(last)]
        seconds = statistics.mean(with_input[_WARM_STEPS:])
        busy = min(statistics.mean(without_input[_WARM_STEPS:]) / seconds, 1)
        program = candidate.compiled.as_text()
        shares = self._profile(program)
        shares = {name: busy * shares.get(name, 0.0) for name in ("matching", "collectives")}
        strategy = candidate.strategy
        passes, size = kernels.count_ring_passes(program, strategy.fsdp)
        traffic = Traffic(strategy.accumulate * passes, strategy.accumulate * size)
        shares = {"input": 1 - busy, **shares}
        return Timing(candidate.devices.count, self._size, seconds, shares, traffic)

    def time_checkpoint(self, folder: storage.Path) -> tuple[float, float]:
        """Returns the seconds until training could go on, and until the files are complete."""

        def remove() -> None:
            is_writer = disks.is_writer(folder)
            with hosts.synchronized():
                if is_writer:
                    epath.Path(folder).rmtree(missing_ok=True)

        items = states.checkpoint_items(self._state, self._frozen)
        remove()
        with contextlib.closing(CheckpointWriter(folder)) as writer:
            for step in (1, 2):  # The first also starts Orbax's threads.
                start = time.perf_counter()
                writer.save(step, items, {})
                blocked = time.perf_counter() - start
                writer.finish()
                written = time.perf_counter() - start
        remove()
        return blocked, written

    def _time_step(self, batches: Iterator[Batch]) -> float:
        start, microbatches = time.perf_counter(), itertools.islice(batches, len(self._indices))
        self._state, metrics = self._candidate.step(self._state, self._frozen, microbatches)
        jax.block_until_ready(self._state)
        jax.device_get(metrics)
        return time.perf_counter() - start

    def _profile(self, program: str) -> dict[str, float]:
        """Traces the longest videos, because `program` is the one that was compiled for them."""
        rows = jax.tree.map(lambda x: x.repeat(self._indices.shape[1], 0), self._loader.longest())
        batches = [self._candidate.step.put(rows.replace(index=index)) for index in self._indices]
        self._time_step(iter(batches))
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                for _ in range(_TRACED_STEPS):
                    self._time_step(iter(batches))
            named = dict.fromkeys(kernels.collective_names(program), "collectives")
            return profiling.time_shares(
                pathlib.Path(folder), program, ["matching", "collectives"], named
            )
