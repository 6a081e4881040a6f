"""Process-wide settings: the cluster, the compilation cache and the memory allocator."""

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
from omnistvg_jax.core import devices, disks, storage, xla_workarounds
from omnistvg_jax.core.errors import TerminatedError

_TRAINING_COMMANDS = "train", "sweep", "scaling", "doctor"
_CACHE_BYTES = 4 * 2**30
# JAX's own second would leave out the text towers, and the random initialisers.
_MIN_CACHED_SECONDS = 0.03
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8  # From glibc's malloc.h.
_THREAD_HEAP_BYTES = 2**26
# Libraries do the matrix products, so a training step gains little from LLVM's costlier passes.
_QUICK_COMPILATION = {
    "xla_backend_optimization_level": "1",
    "xla_backend_extra_options": "xla_cpu_disable_loop_unrolling",
}


def start(args: argparse.Namespace) -> None:
    """Sets up the process for a command that runs a model. Call it before any use of a device."""
    # With other flags, `eval` would not find the programs that `train` has cached.
    configure_cpu(trains=args.command in (*_TRAINING_COMMANDS, "eval"))
    if args.command in _TRAINING_COMMANDS and "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(devices.GPU_MEMORY_FRACTION))
    if "coordinator" in args:
        clusters.join(args)
    if not is_first_host():
        logging.getLogger("omnistvg_jax").setLevel(logging.WARNING)
    _enable_compilation_cache()


def is_first_host() -> bool:
    """Unlike `jax.process_index`, this does not initialize the devices of a single host."""
    return not (jax.distributed.is_initialized() and jax.process_index())


@contextlib.contextmanager
def raise_on_sigterm(message: str) -> Iterator[None]:
    """Turns SIGTERM into an exception, so that the command cleans up as it does after Ctrl-C."""

    def stop(*_: object) -> None:
        raise TerminatedError(message)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def use_cpu_only() -> None:
    """Keeps JAX from opening an accelerator, for a command that needs none."""
    jax.config.update("jax_platforms", "cpu")
    # Without these, libtpu queries a cloud metadata server about the machine.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v5litepod-8"
    )


def _enable_compilation_cache() -> None:
    """Lets the next run reuse compiled steps. JAX's own cache settings take precedence."""
    # cuDNN's attention puts an address in the program, which would give every run another key.
    if "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY" not in os.environ:
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_SECONDS)
    if jax.distributed.is_initialized():  # See `use_workdir_compilation_cache`.
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_dir()))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def use_workdir_compilation_cache(workdir: storage.Path) -> None:
    """Moves the compilation cache into the workdir of a run on several hosts or in a bucket.

    Only the first host writes to the cache. The hosts autotune GPU kernels together, so a host
    that compiled while the first one had a cache hit would be left waiting for it.
    """
    remote, distributed = storage.is_remote(workdir), jax.distributed.is_initialized()
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not (remote or distributed):
        return
    folder = workdir / "compiled"
    if not remote:
        disks.sync_folder(pathlib.Path(folder), disks.is_writer(workdir))
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # Their path is in the key.
    compilation_cache.reset_cache()


def configure_cpu(*, trains: bool) -> None:
    """Tunes a machine without accelerators. This works only before JAX starts its threads."""
    if not platforms.is_cpu_only():
        return
    for option, value in _QUICK_COMPILATION.items() if trains else ():
        xla_workarounds.set_default_flag(option, value)
    if platform.libc_ver()[0] == "glibc":
        _keep_freed_memory(trains)


def _keep_freed_memory(trains: bool) -> None:
    """Keeps glibc from returning freed memory to Linux.

    XLA frees its buffers after each use, and mapping and zeroing those pages again can take as
    long as the arithmetic. Only the main thread's arena can keep large blocks. Inference therefore
    puts all threads in that arena. Training runs its programs on the main thread instead, since
    the threads of the compiler and the loader would wait for one arena's lock.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    if trains:
        libc.mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    else:
        libc.mallopt(_M_ARENA_MAX, 1)
    # Request huge pages for a large untouched block, which stays in the heap once it is freed.
    libc.malloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(psutil.virtual_memory().total // 2)
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
