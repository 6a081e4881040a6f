"""Runs the command line as `python -m omnistvg_jax`."""

import sys

from omnistvg_jax.cli import main

sys.exit(main())
