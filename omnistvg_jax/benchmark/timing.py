"""Clocks, the matrix-product ceiling and peak memory."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from omnistvg_jax.training import runtime

T = TypeVar("T")


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """Returns the result, once it is ready, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def first_and_median(call: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Returns the seconds of the first call, which compiles, and the median of those after it."""
    first, *others = (timed(call)[1] for _ in range(repeats + 1))
    return first, statistics.median(others)


def ceiling(dtype: jax.typing.DTypeLike) -> float:
    """Returns one device's best FLOP/s on a large matrix product."""
    size = 2048 if jax.default_backend() == "cpu" else 16384
    matrix, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.dot)
    return 2 * size**3 / min(timed(lambda: product(matrix, matrix))[1] for _ in range(10))


def peak_memory() -> int:
    """Returns bytes: the first accelerator's peak or, on a CPU, this whole process's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else runtime.peak_host_memory()
