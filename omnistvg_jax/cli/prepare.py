"""`omnistvg prepare`."""

import argparse

from omnistvg_jax import settings, tasks
from omnistvg_jax.pipelines import sources


def run(args: argparse.Namespace) -> None:
    config = settings.override(settings.load(args.config), args.overrides)
    tasks.for_config(config)
    present = sources.builder_type(config.data).split_names(config.data)
    # With no splits, opening one says how to get the data.
    for name in [args.split] if args.split else present or ["train"]:
        sources.open_split(config.data, name)
