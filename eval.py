"""The same as `omnistvg eval`; see `python eval.py --help`."""

import sys

from omnistvg_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
