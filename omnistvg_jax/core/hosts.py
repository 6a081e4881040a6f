"""The processes of one run, through JAX's distributed runtime. A plain run is a single host."""

import contextlib
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from omnistvg_jax.core.errors import UserError

T = TypeVar("T")


def is_first() -> bool:
    """The first host alone writes files and shows progress."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Returns every host's `value`, in the hosts' order."""
    if jax.process_count() == 1:
        return [value]
    content = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = multihost_utils.process_allgather(len(content)).max()
    padded = multihost_utils.process_allgather(np.pad(content, (0, longest - len(content))))
    return [pickle.loads(row.tobytes()) for row in padded]


def check_same(value: object, fault: str) -> None:
    if any(other != value for other in gather(value)):
        raise UserError(fault)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts to finish the block. A fault on one stops all, so that none hangs."""
    try:
        yield
    except (UserError, OSError) as error:
        gather(str(error))
        raise
    for host, fault in enumerate(gather("")):
        if fault:
            raise UserError(f"Host {host}: {fault}")


@contextlib.contextmanager
def termination() -> Iterator[Callable[[int], bool]]:
    """Gives a function, called after every step, that tells whether SIGTERM has asked to stop."""
    if jax.distributed.is_initialized():  # JAX catches the signal, and agrees on one step.
        yield multihost_utils.reached_preemption_sync_point
        return
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield lambda _: False
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield lambda _: asked.is_set()
    finally:
        signal.signal(signal.SIGTERM, previous)
