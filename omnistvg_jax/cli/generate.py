"""`omnistvg generate`."""

import argparse

from omnistvg_jax.errors import UserError
from omnistvg_jax.synthetic import shapes


def run(args: argparse.Namespace) -> None:
    if any(args.folder.glob("annos/*")):
        raise UserError(f"{args.folder} already holds annotations; choose another folder.")
    shapes.generate(args.folder, dict.fromkeys(("train", "test"), args.videos), args.seed)
    print(f"Wrote {args.videos} training and {args.videos} test videos to {args.folder}.")
