"""The processes of one run, through JAX's distributed runtime. A plain run is a single host."""

import argparse
import contextlib
import logging
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from omnistvg_jax.errors import UserError

T = TypeVar("T")


def connect(args: argparse.Namespace) -> None:
    """Joins the other hosts if the flags ask for it. It must precede any use of a device."""
    if args.coordinator:
        local = args.coordinator.startswith(("localhost:", "127.0.0.1:"))
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator if local else None,
        )
    elif args.distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UserError(
                f"--distributed found no TPU pod or Slurm job ({error}) Name the hosts with "
                "--coordinator=HOST:PORT --num_processes=N --process_id=I."
            ) from error
    if not is_first():
        logging.getLogger("omnistvg_jax").setLevel(logging.WARNING)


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
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield lambda _: asked.is_set()
    finally:
        signal.signal(signal.SIGTERM, previous)
