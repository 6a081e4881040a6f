"""The process as a whole: its hosts, its compilation cache and its memory."""

import argparse
import contextlib
import ctypes
import logging
import mmap
import os
import pathlib
import platform
import signal
from collections.abc import Iterator

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from omnistvg_jax.cli import clusters, platforms
from omnistvg_jax.core import devices, disks, storage
from omnistvg_jax.core.errors import TerminatedError

_TRAINING = "train", "sweep", "doctor"
_CACHE_BYTES = 4 * 2**30
# M_TRIM_THRESHOLD: never. M_MMAP_MAX: none. M_ARENA_MAX: one, as only the main arena obeys those.
_MALLOC_OPTIONS = {-1: -1, -4: 0, -8: 1}


def start(args: argparse.Namespace) -> None:
    """Readies the process for a command that runs a model. It must precede any use of a device."""
    reuse_memory()
    if args.command in _TRAINING and "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(devices.GPU_MEMORY_FRACTION))
    if "coordinator" in args:
        clusters.join(args)
    if not is_first():
        logging.getLogger("omnistvg_jax").setLevel(logging.WARNING)
    _keep_compilations()


def is_first() -> bool:
    """On a single host it starts no device."""
    return not (jax.distributed.is_initialized() and jax.process_index())


@contextlib.contextmanager
def stoppable(notice: str) -> Iterator[None]:
    """Lets SIGTERM unwind the command, as Ctrl-C does."""

    def stop(*_: object) -> None:
        raise TerminatedError(notice)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def without_accelerators() -> None:
    """Readies it for work that needs no accelerator. None is opened, even if there is one."""
    jax.config.update("jax_platforms", "cpu")
    # Without these, libtpu asks a cloud metadata server about the machine.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v5litepod-8"
    )


def _keep_compilations() -> None:
    """Lets the next run reuse compiled steps. JAX's own cache settings take precedence."""
    # cuDNN's attention puts an address in the program, which would give every run another key.
    if "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY" not in os.environ:
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if jax.distributed.is_initialized():  # See `keep_compilations_in`.
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_dir()))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def keep_compilations_in(workdir: storage.Path) -> None:
    """Keeps compiled programs with a run that is on several hosts, or that outlives its machine.

    Only the first host writes them. The others must find the same ones, or they would wait for its
    share of a GPU's autotuning.
    """
    remote, folder = storage.is_remote(workdir), workdir / "compiled"
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not (
        remote or jax.distributed.is_initialized()
    ):
        return
    if not remote:
        disks.sync_folder(pathlib.Path(folder), disks.is_writer(workdir))
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # Their path is in the key.
    compilation_cache.reset_cache()


def reuse_memory() -> None:
    """On a CPU, XLA frees its buffers after each use, and glibc would hand them back to Linux.

    Having those pages mapped and zeroed again can take as long as the arithmetic. This works only
    before JAX starts its threads, so it cannot ask JAX for the devices.
    """
    if platform.libc_ver()[0] != "glibc" or not platforms.is_cpu_only():
        return
    libc = ctypes.CDLL(None)
    for option, value in _MALLOC_OPTIONS.items():
        libc.mallopt(option, value)
    # The heap gets huge pages, by marking a block that is never touched and then stays with it.
    libc.malloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(psutil.virtual_memory().total // 2)
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
