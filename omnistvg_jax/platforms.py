"""What accelerators this machine has, found without starting JAX."""

import importlib.metadata
import os
import pathlib
import sys


def is_cpu_only() -> bool:
    devices = pathlib.Path("/dev")
    tpu = any(devices.glob("accel[0-9]*")) or any(devices.glob("vfio/[0-9]*"))
    return not tpu and not importlib.metadata.entry_points(group="jax_plugins")


def skip_absent_tpu() -> None:
    """libtpu, which `omnistvg plan` needs, would ask a metadata server for a TPU, and complain."""
    if not is_cpu_only():
        return
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if (jax := sys.modules.get("jax")) and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
