"""`omnistvg plan`."""

import argparse
import json

import jax

from omnistvg_jax import settings
from omnistvg_jax.training import planning


def run(args: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")  # No accelerator is opened, even if there is one.
    config = settings.override(settings.load(args.config), args.overrides)
    plan = planning.plan(config, args.tpu)
    if args.json:
        print(json.dumps(plan, indent=2))
        return
    print(
        f"{plan['tpu']}: {plan['chips']} chips, each with {plan['videos_per_device']} x "
        f"{plan['frames']} frames at a time.\n"
        f"Memory on each chip: {plan['bytes_per_device'] / 2**30:.2f} of "
        f"{plan['capacity_bytes'] / 2**30:.2f} GiB.\n"
        f"Work in a step: {plan['flops_per_step'] / 1e12:,.3f} TFLOP."
    )
    print(
        "It fits."
        if plan["fits"]
        else "It does not fit. Try --config.train.accumulate=N, --config.model.remat=true, "
        "--config.parallel.fsdp=N or a lower --config.data.max_frames."
    )
