"""Describes the machine, and finds packages that do not match its JAX."""

import importlib.metadata
import os
import platform
import re
from typing import Any

import jax
import psutil
from packaging.requirements import Requirement

from omnistvg_jax.core.versions import library_versions
from omnistvg_jax.training.memory import Hardware

_SETTINGS = "JAX_PLATFORMS", "XLA_FLAGS", "XLA_PYTHON_CLIENT_MEM_FRACTION", "CUDA_VISIBLE_DEVICES"


def software(gpu_fault: str) -> dict[str, Any]:
    """Lists package versions. This initialises no device, so it works when the devices do not."""
    found = library_versions()
    faults = [*mismatches(found), *filter(None, [gpu_fault])]
    return {
        "passed": not faults,
        **({"error": " ".join(faults)} if faults else {}),
        "system": platform.platform(),
        **found,
        **{name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }


def mismatches(versions: dict[str, str]) -> list[str]:
    """Describes each GPU plugin or libtpu whose version is not the one that JAX needs."""
    plugins = (name for name in versions if re.fullmatch(r"jax-\w+-(plugin|pjrt)", name))
    requirements = [Requirement(f"{name}=={versions['jaxlib']}") for name in plugins]
    declared = map(Requirement, importlib.metadata.requires("jax") or ())
    requirements += [required for required in declared if required.name == "libtpu"][:1]
    return [
        f"{required.name} is {versions[required.name]}, but this JAX needs {required.specifier}."
        for required in requirements
        if required.name in versions
        and not required.specifier.contains(versions[required.name], prereleases=True)
    ]


def devices() -> dict[str, Any]:
    first = jax.local_devices()[0]
    return {
        "passed": True,
        "devices": f"{jax.device_count()} x {first.device_kind}",
        "platform": " ".join(first.client.platform_version.split()),
        "hosts": jax.process_count(),
        "usable_gib_per_device": Hardware.detect().capacity / 2**30,
        "host_cores": os.cpu_count(),
        "host_gib": psutil.virtual_memory().total / 2**30,
    }
