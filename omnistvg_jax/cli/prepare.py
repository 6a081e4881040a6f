"""`omnistvg prepare`."""

import argparse

from omnistvg_jax import settings, tasks
from omnistvg_jax.pipelines import sources


def run(args: argparse.Namespace) -> None:
    config = settings.override(settings.load(args.config), args.overrides)
    tasks.for_config(config)
    builder = sources.builder_type(config.data)
    present = builder.split_names(config.data)
    if not present:
        builder.locate(config.data, "train")  # It says how to get the data.
    for name in [args.split] if args.split else present:
        sources.open_split(config.data, name)
