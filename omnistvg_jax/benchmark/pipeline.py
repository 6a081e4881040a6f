"""Times the trainer's loader on a config's training split."""

import time
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import tasks
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.loader import Loader

_SAMPLES = 128
_FEWEST_STEPS = 16  # The first few also pay for mapping the prefetch buffers.


def measure(config: ConfigDict) -> dict[str, Any]:
    task_type = tasks.for_config(config)
    split = sources.open_training(config.data)["train"]
    loader = Loader(task_type(config, task_type.fit_assets(config, split)), split, config)
    size = config.train.batch_size
    steps = max(-(-_SAMPLES // size), _FEWEST_STEPS)
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in loader.batches(0, steps, np.arange(size)[None]):
        pass
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    frames = sum(slot.length for step in range(steps) for slot in loader.schedule.step(step)[0])
    return {
        "samples": steps * size,
        "frames_per_sample": frames / (steps * size),
        "cpu_s_per_sample": cpu / (steps * size),
        "samples_per_s": steps * size / wall,
        "buckets": loader.schedule.buckets,
        "padding_share": loader.schedule.padding_share(),
    }
