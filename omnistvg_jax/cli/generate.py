"""`omnistvg generate`."""

import argparse

from omnistvg_jax import annotations
from omnistvg_jax.synthetic import shapes


def run(args: argparse.Namespace) -> None:
    annotations.refuse_labelled(args.folder)
    shapes.generate(args.folder, dict.fromkeys(("train", "test"), args.videos), args.seed)
    print(f"Wrote {args.videos} training and {args.videos} test videos to {args.folder}.")
