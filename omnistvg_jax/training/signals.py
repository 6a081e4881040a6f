"""Tells all hosts, at the same step, that a signal asks to stop or that a checkpoint is due."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np

from omnistvg_jax.core import hosts
from omnistvg_jax.core.devices import Devices


class SignalMonitor:
    def __init__(self, devices: Devices, minutes: float) -> None:
        self._devices, self._seconds = devices, 60 * minutes
        self._signal, self._saved = 0, time.monotonic()
        self._highest = jax.jit(lambda rows: rows.max(0), out_shardings=devices.replicated)
        self._agreed: jax.Array | np.ndarray = np.zeros(2, np.int32)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """A signal that is ignored, as SIGHUP is under `nohup`, stays so."""
        before = {}
        if threading.current_thread() is threading.main_thread():  # Only that one gets signals.
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                if signal.getsignal(number) != signal.SIG_IGN:
                    before[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def poll(self) -> tuple[int, bool]:
        """Returns the number of the signal that asks to stop, or 0, and whether a save is due.

        Several hosts learn of it one step late, so that none has to wait for its devices.
        """
        own = self._signal, time.monotonic() - self._saved >= self._seconds
        if jax.process_count() == 1:
            return own
        number, due = np.asarray(self._agreed).tolist()
        rows = np.tile(np.array(own, np.int32), (jax.local_device_count(), 1))
        shared = jax.make_array_from_process_local_data(self._devices.batch_sharding, rows)
        self._agreed = self._highest(shared)
        return number, bool(due)

    def pending(self) -> int:
        """Returns a signal that came too late for `poll`, or 0."""
        return max(hosts.gather(self._signal))

    def restart_clock(self) -> None:
        """Follows every save."""
        self._saved, self._agreed = time.monotonic(), np.asarray(self._agreed) * [1, 0]

    def _note(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._signal = number
