"""Times a config's loader over two passes of 3,072 examples, in the checkout on the PYTHONPATH.

    python tests/benchmark/loader.py rgtr:custom data.source=FOLDER train.batch_size=256

With `--cores`, the loader starts the threads of a machine with that many. The busiest thread's time
bounds the rate that more cores could give.
"""

import argparse
import os
import time

import numpy as np
import psutil

from omnistvg_jax import settings, tasks
from omnistvg_jax.pipelines import sources
from omnistvg_jax.training.loader import Loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("fields", nargs="*")
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    parser.add_argument("--examples", type=int, default=3072)
    args = parser.parse_args()
    fields = dict(field.split("=", 1) for field in args.fields)
    task = tasks.for_config(settings.override(settings.load(args.config), fields))
    split = sources.open_train_and_val(task.data())["train"]
    os.cpu_count = lambda: args.cores
    loader, size = Loader(task.fitted(split), split), task.config.train.batch_size
    steps, process = args.examples // size, psutil.Process()
    for first in 0, steps:
        before = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
        start, cpu = time.perf_counter(), time.process_time()
        batches = loader.batches(first, first + 2 * steps, np.arange(size, dtype=np.int32)[None])
        for _ in range(steps):
            next(batches)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        busiest = max(t.user_time + t.system_time - before.get(t.id, 0) for t in process.threads())
        batches.close()
        count = steps * size
        print(
            f"{count / seconds:.0f} examples a second. Each takes {1e3 * cpu / count:.2f} CPU-ms, "
            f"and {1e3 * busiest / count:.2f} in the busiest thread."
        )


if __name__ == "__main__":
    main()
