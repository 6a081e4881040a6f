"""The process as a whole: its compilation cache and its memory."""

import argparse
import ctypes
import os
import platform
import resource
import sys

import jax

from omnistvg_jax import platforms, storage
from omnistvg_jax.training import hosts

_CACHE_BYTES = 4 * 2**30
# M_TRIM_THRESHOLD: never. M_MMAP_MAX: none. M_ARENA_MAX: one, as only the main arena obeys those.
_MALLOC_OPTIONS = {-1: -1, -4: 0, -8: 1}


def start(args: argparse.Namespace) -> None:
    """Readies the process for a command that trains or evaluates."""
    reuse_memory()
    hosts.connect(args)
    keep_compilations()


def keep_compilations() -> None:
    """Lets the next run reuse compiled steps. JAX's own cache settings take precedence."""
    # cuDNN's attention puts an address in the program, which would give every run another key.
    if "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY" not in os.environ:
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    # Only the first host writes the cache. Without a shared home it alone would skip compiling
    # after a restart, and the others would wait for its share of the GPU's autotuning.
    alone = not jax.distributed.is_initialized()
    if alone and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache()))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def peak_host_memory() -> int:
    """Returns the most bytes that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def reuse_memory() -> None:
    """On a CPU, XLA frees its buffers after each use, and glibc would hand them back to Linux.

    Having those pages mapped and zeroed again can take as long as the arithmetic. This works only
    before JAX starts its threads, so it cannot ask JAX for the devices.
    """
    if platform.libc_ver()[0] == "glibc" and platforms.is_cpu_only():
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
