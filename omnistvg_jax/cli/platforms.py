"""What accelerators this machine has, and whether JAX can use them, found without starting JAX."""

import functools
import importlib.metadata
import logging
import os
import pathlib
import sys

_log = logging.getLogger(__name__)
_DEVICES = pathlib.Path("/dev")


def is_cpu_only() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return not plugins and not _has("accel[0-9]*", "vfio/[0-9]*")


def choose() -> None:
    """Settles JAX's platforms. It must precede any use of a device."""
    jax = sys.modules.get("jax")
    asked = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    if asked != "cpu":
        _warn_of_an_unusable_gpu()
    if asked and "cpu" not in asked.split(","):
        chosen = f"{asked},cpu"  # Parameters are drawn there, and the matcher runs there.
    elif not asked and is_cpu_only():
        chosen = "cpu"  # libtpu, which `omnistvg plan` needs, would ask a metadata server.
    else:
        return
    os.environ["JAX_PLATFORMS"] = chosen
    if jax:
        jax.config.update("jax_platforms", chosen)


@functools.cache
def _warn_of_an_unusable_gpu() -> None:
    """JAX warns of a missing plugin only if it is left to choose the platforms."""
    if not _has("nvidia[0-9]*", "nvidiactl", "dxg"):  # The last is WSL's.
        return
    if is_cpu_only():
        _log.warning(
            "This machine seems to have an NVIDIA GPU, but JAX has no plugin and will use the CPU. "
            'Run `pip install "jax[cuda12]"`, or set JAX_PLATFORMS=cpu if you want the CPU.'
        )
    elif _installed("nvidia-cudnn-cu12") and _installed("nvidia-cudnn-cu13"):
        _log.warning(
            "cuDNN is installed for both CUDA 12 and CUDA 13, which overwrite each other's files, "
            "so JAX may fail on the GPU. PyPI's torch brings CUDA 13's. This package needs no "
            "PyTorch: install it in a new environment without."
        )


def _has(*patterns: str) -> bool:
    return any(any(_DEVICES.glob(pattern)) for pattern in patterns)


def _installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
