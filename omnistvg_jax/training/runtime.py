"""The process as a whole: its compilation cache and its memory."""

import os
import pathlib
import resource
import sys

import jax

_CACHE_BYTES = 4 * 2**30


def keep_compilations() -> None:
    """Lets the next run reuse compiled steps. JAX's own cache settings take precedence."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "omnistvg_jax"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def peak_host_memory() -> int:
    """Returns the most bytes that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
