"""Finds this machine's accelerators, and whether JAX can use them, without starting JAX."""

import functools
import importlib.metadata
import logging
import os
import pathlib
import sys

_log = logging.getLogger(__name__)
_DEVICES = pathlib.Path("/dev")
_PCI = pathlib.Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def is_cpu_only() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return not plugins and not _has_device("accel[0-9]*", "vfio/[0-9]*")


def has_tpu() -> bool:
    """Tells whether this machine has a TPU that JAX is allowed to use."""
    return "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu") and any(
        vendor.read_text().strip() == _GOOGLE_VENDOR_ID
        and vendor.with_name("device").read_text().strip() in _TPU_DEVICE_IDS
        for vendor in _PCI.glob("*/vendor")
    )


def count_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(list(filter(None, visible.split(","))))
    return len(list(_DEVICES.glob("nvidia[0-9]*")))


def select_platforms() -> str:
    """Sets JAX's platforms before any device is used. Returns a warning if a GPU is unusable."""
    jax = sys.modules.get("jax")
    vendors = {path.read_text().strip() for path in _PCI.glob("*/vendor")} or {_GOOGLE_VENDOR_ID}
    if not (_GOOGLE_VENDOR_ID in vendors and _has_device("accel[0-9]*", "vfio/[0-9]*")):
        # Without this, libtpu queries a cloud metadata server for TPUs that cannot be there.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    requested = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    warning = _warn_if_gpu_unusable() if requested != "cpu" else ""
    if requested and "cpu" not in requested.split(","):
        chosen = f"{requested},cpu"  # Initialization and the matcher run on the CPU.
    elif not requested and is_cpu_only():
        chosen = "cpu"  # libtpu, which `omnistvg plan` needs, would query a metadata server.
    else:
        return warning
    os.environ["JAX_PLATFORMS"] = chosen
    if jax:
        jax.config.update("jax_platforms", chosen)
    return warning


@functools.cache
def _warn_if_gpu_unusable() -> str:
    """JAX warns of a missing plugin only if it is left to choose the platforms."""
    if not _has_device("nvidia[0-9]*", "nvidiactl", "dxg"):  # The last is WSL's.
        return ""
    warning = ""
    if is_cpu_only():
        warning = (
            "This machine seems to have an NVIDIA GPU, but JAX has no plugin and will use the CPU. "
            'Run `pip install "jax[cuda12]"`, or set JAX_PLATFORMS=cpu if you want the CPU.'
        )
    elif _installed("nvidia-cudnn-cu12") and _installed("nvidia-cudnn-cu13"):
        warning = (
            "cuDNN is installed for both CUDA 12 and CUDA 13, which overwrite each other's files, "
            "so JAX may fail on the GPU. PyPI's torch brings CUDA 13's. This package needs no "
            "PyTorch: install it in a new environment without torch."
        )
    if warning:
        _log.warning(warning)
    return warning


def _has_device(*patterns: str) -> bool:
    return any(any(_DEVICES.glob(pattern)) for pattern in patterns)


def _installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
