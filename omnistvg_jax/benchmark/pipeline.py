"""Times the data loader on a config's training split."""

import time
from typing import Any

import numpy as np

from omnistvg_jax.pipelines import sources
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.loader import Loader

_SAMPLES = 128
_MIN_STEPS = 16  # The first few also pay for mapping the prefetch buffers.


def measure(task: Task) -> dict[str, Any]:
    split = sources.open_train_and_val(task.data())["train"]
    loader, size = Loader(task.fitted(split), split), task.config.train.batch_size
    steps = max(-(-_SAMPLES // size), _MIN_STEPS)
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in loader.batches(0, steps, np.arange(size)[None]):
        pass
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    frames = sum(slot.length for step in range(steps) for slot in loader.sampler.step(step)[0])
    return {
        "samples": steps * size,
        "frames_per_sample": frames / (steps * size),
        "cpu_s_per_sample": cpu / (steps * size),
        "samples_per_s": steps * size / wall,
        "buckets": loader.sampler.buckets,
        "padding_share": loader.sampler.padding_share(),
    }
