"""Limits what XLA fuses into one kernel on a CPU.

XLA recomputes cheap elementwise operations in every kernel that reads their result. Along a
residual stream, the kernel of each layer then repeats the additions of all earlier layers. That is
slow to run, and slow to compile too, since only kernels that are identical are compiled once.
"""

from typing import TypeVar

import jax

Arrays = TypeVar("Arrays")


@jax.jit
def computed_once(arrays: Arrays) -> Arrays:
    """Returns the arrays, which a CPU then stores rather than recomputes, as it does gradients."""
    return jax.lax.platform_dependent(arrays, cpu=jax.lax.optimization_barrier, default=lambda x: x)
