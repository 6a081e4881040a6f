"""The processes of one run, through JAX's distributed runtime. A plain run is a single host.

Every host has to make the same calls, in the same order, from its main thread.
"""

import contextlib
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from omnistvg_jax.core.errors import UserError

T = TypeVar("T")
_PATIENCE_MS = 7 * 24 * 3600 * 1000  # The runtime's heartbeat notices a host that has died.
_meetings = itertools.count()


class _ElsewhereError(UserError):
    """Another host has met a fault."""

    told_to_all = True


def is_first() -> bool:
    """The first host alone shows progress and writes reports."""
    return jax.process_index() == 0


def local_batch(batch: T) -> T:
    """Returns this host's part of arrays that hold every host's videos."""
    return jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], batch)


def gather(value: T) -> list[T]:
    """Returns every host's `value`, in the hosts' order."""
    faults, values = zip(*_exchange((None, value)), strict=True)
    for host, fault in enumerate(faults):
        if fault is not None:
            raise _ElsewhereError(f"Host {host}: {fault}")
    return list(values)


def broadcast(content: bytes, sender: int) -> bytes:
    """Returns the sender's `content`. Unlike `gather`, it holds only one copy of it."""
    size, sending = gather(len(content))[sender], jax.process_index() == sender
    words = _padded(content if sending else b"", size)
    return multihost_utils.broadcast_one_to_all(words, sending).tobytes()[:size]


def check_same(value: object, fault: str) -> None:
    if any(other != value for other in gather(value)):
        raise UserError(fault)


@contextlib.contextmanager
def synchronized() -> Iterator[None]:
    """Waits for all hosts to finish the block. A fault on one stops all, so that none hangs.

    The block may gather, broadcast and hold such blocks, but not run a program over all hosts.
    """
    try:
        yield
    except Exception as error:
        if not getattr(error, "told_to_all", False):
            vars(error)["told_to_all"] = True
            _exchange((str(error), None))
        raise
    gather(None)


def _exchange(value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [value]
    import orbax.checkpoint as ocp  # Slow to import.

    # A collective would time out while one host downloads or prepares for hours.
    ocp.multihost.get_barrier_sync_fn()(key=f"hosts/{next(_meetings)}", timeout_ms=_PATIENCE_MS)
    content = pickle.dumps(value)
    longest = int(multihost_utils.process_allgather(len(content)).max())
    rows = multihost_utils.process_allgather(_padded(content, longest))
    return [pickle.loads(row.tobytes()) for row in rows]


def _padded(content: bytes, size: int) -> np.ndarray:
    """Rounds `size` up to a power of two, since each length is a program to compile."""
    return np.frombuffer(content.ljust(max(1 << (size - 1).bit_length(), 4096), b"\0"), np.uint32)
