"""Communication between the hosts (JAX processes) of a run. Everything also works on one host.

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
_TIMEOUT_MS = 7 * 24 * 3600 * 1000  # JAX's heartbeat, not this timeout, detects a dead host.
_barrier_ids = itertools.count()


class _OtherHostError(UserError):
    """Another host has failed."""

    known_to_all_hosts = True


def is_first() -> bool:
    """Returns whether this is host 0, which alone shows progress and writes reports."""
    return jax.process_index() == 0


def local_batch(batch: T) -> T:
    """Returns this host's slice of the global batch."""
    return jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], batch)


def gather(value: T) -> list[T]:
    """Returns every host's `value`, in the hosts' order."""
    errors, values = zip(*_all_gather((None, value)), strict=True)
    for host, error in enumerate(errors):
        if error is not None:
            raise _OtherHostError(f"Host {host}: {error}")
    return list(values)


def broadcast(content: bytes, sender: int) -> bytes:
    """Returns the sender's `content`. Unlike `gather`, it holds only one copy of it."""
    size, sending = gather(len(content))[sender], jax.process_index() == sender
    words = _as_padded_array(content if sending else b"", size)
    return multihost_utils.broadcast_one_to_all(words, sending).tobytes()[:size]


def check_same(value: object, message: str) -> None:
    if any(other != value for other in gather(value)):
        raise UserError(message)


@contextlib.contextmanager
def synchronized() -> Iterator[None]:
    """Waits for all hosts to finish the block. An error on one is raised on all, so none hangs.

    The block may call this module, but may not run a jitted function that spans several hosts.
    """
    try:
        yield
    except Exception as error:
        if not getattr(error, "known_to_all_hosts", False):
            vars(error)["known_to_all_hosts"] = True
            _all_gather((str(error), None))
        raise
    gather(None)


def _all_gather(value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [value]
    import orbax.checkpoint as ocp  # Slow to import.

    # A collective would time out while one host downloads or prepares for hours.
    ocp.multihost.get_barrier_sync_fn()(key=f"hosts/{next(_barrier_ids)}", timeout_ms=_TIMEOUT_MS)
    content = pickle.dumps(value)
    longest = int(multihost_utils.process_allgather(len(content)).max())
    rows = multihost_utils.process_allgather(_as_padded_array(content, longest))
    return [pickle.loads(row.tobytes()) for row in rows]


def _as_padded_array(content: bytes, size: int) -> np.ndarray:
    """Pads to a power of two of at least `size` bytes, because each length is compiled anew."""
    return np.frombuffer(content.ljust(max(1 << (size - 1).bit_length(), 4096), b"\0"), np.uint32)
