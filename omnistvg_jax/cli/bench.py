"""`omnistvg bench`."""

import argparse
import json
from typing import Any

from flax import traverse_util

from omnistvg_jax import settings
from omnistvg_jax.benchmark.steps import StepBenchmark
from omnistvg_jax.training import runtime


def run(args: argparse.Namespace) -> None:
    runtime.reuse_memory()
    config = settings.override(settings.load(args.config), args.overrides)
    if args.pipeline:
        from omnistvg_jax.benchmark import pipeline  # The steps must run without TFDS and Grain.

        results = pipeline.measure(config)
    else:
        benchmark = StepBenchmark(config, frames=args.frames, videos_per_device=args.batch)
        results = benchmark.measure(args.repeats, by_part=args.parts, trace=args.trace)
    print(json.dumps(results, indent=2) if args.json else _table(results))


def _table(results: dict[str, Any]) -> str:
    rows = traverse_util.flatten_dict(results, sep=".")
    width = max(map(len, rows))
    return "\n".join(
        f"{name:{width}}  {value:{',.3f' if isinstance(value, float) else ''}}"
        for name, value in rows.items()
    )
