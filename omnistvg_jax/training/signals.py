"""Lets all hosts agree, after each step, on whether to save a checkpoint or stop for a signal."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.experimental import multihost_utils

MAX_SAVING_SHARE = 0.05  # Of the time, for the checkpoints that may be skipped.


class Status(NamedTuple):
    signal: int  # One that any host has received, or 0.
    is_save_due: bool  # By the clock.
    can_afford_save: bool


class SignalMonitor:
    def __init__(self, checkpoint_minutes: float) -> None:
        self._interval, self._signal = 60 * checkpoint_minutes, 0
        self._next_save, self._affordable_at = time.monotonic() + self._interval, 0.0

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Times a save, from which the next one is counted."""
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._next_save = end + self._interval
        self._affordable_at = start + (end - start) / MAX_SAVING_SHARE

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Defers signals to `poll`. One that is ignored, as SIGHUP is under `nohup`, stays so."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # No other gets signals.
                for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                    if (previous := signal.getsignal(number)) != signal.SIG_IGN:
                        signal.signal(number, self._handle)
                        stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    def poll(self) -> Status:
        now = time.monotonic()
        local = np.array(
            [self._signal, now >= self._next_save, now < self._affordable_at], np.int32
        )
        number, is_due, is_early = multihost_utils.process_allgather(local).max(axis=0).tolist()
        return Status(number, bool(is_due), not is_early)

    def _handle(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # A second Ctrl-C does not wait for the step.
            raise KeyboardInterrupt
        self._signal = number
