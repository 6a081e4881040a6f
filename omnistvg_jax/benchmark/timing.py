"""Clocks, the matrix-product ceiling and peak memory."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from omnistvg_jax.core.devices import peak_host_memory


def timed(call: Callable[[], object]) -> float:
    """Returns the seconds until the result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def first_and_median(call: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Returns the seconds of the first call, which compiles, and the median of those after it."""
    first, *others = (timed(call) for _ in range(repeats + 1))
    return first, statistics.median(others)


def ceiling(dtype: jax.typing.DTypeLike) -> float:
    """Returns one device's best FLOP/s on a large matrix product."""
    size = 2048 if jax.default_backend() == "cpu" else 16384
    matrix, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.dot)
    return 2 * size**3 / min(timed(lambda: product(matrix, matrix)) for _ in range(10))


def peak_memory() -> int:
    """Returns bytes: the first accelerator's peak or, on a CPU, this whole process's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_host_memory()
