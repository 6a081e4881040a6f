"""The same as `omnistvg train`; see `python train.py --help`."""

import sys

from omnistvg_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
