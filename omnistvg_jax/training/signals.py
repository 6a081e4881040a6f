"""Lets all hosts agree, after each step, on whether to save a checkpoint or stop for a signal."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import numpy as np
from jax.experimental import multihost_utils


class SignalMonitor:
    def __init__(self, checkpoint_minutes: float) -> None:
        self._interval, self._signal = 60 * checkpoint_minutes, 0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._next_save = time.monotonic() + self._interval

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

    def poll(self) -> tuple[int, bool]:
        """Returns the signal that any host has received, or 0, and whether a checkpoint is due."""
        local = np.array([self._signal, time.monotonic() >= self._next_save], np.int32)
        number, is_due = multihost_utils.process_allgather(local).max(axis=0).tolist()
        return number, bool(is_due)

    def _handle(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # A second Ctrl-C does not wait for the step.
            raise KeyboardInterrupt
        self._signal = number
