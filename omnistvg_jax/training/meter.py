"""What the trainer remembers between steps, besides the arrays."""

import dataclasses
import logging
import time
from collections.abc import Callable

import jax
import numpy as np

from omnistvg_jax.core.devices import peak_host_memory
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.training.step import Report

_log = logging.getLogger(__name__)
_MOST_NAMED = 32


@dataclasses.dataclass
class Tally:
    """It is saved with each checkpoint, so that a resumed run logs what an unbroken one would."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_steps: int = 0
    skipped_steps: int = 0
    streak: list[list[str]] = dataclasses.field(default_factory=list)  # Each skip's suspects.


class Meter:
    """Reads each step's report one step late, so that the devices never wait for the host."""

    def __init__(
        self, tally: Tally, videos_of: Callable[[int], list[str]], max_skipped: int
    ) -> None:
        self.tally, self._videos_of, self._max_skipped = tally, videos_of, max_skipped
        self._running: tuple[int, Report] | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._videos = time.perf_counter(), 0

    def add(self, step: int, report: Report) -> None:
        self.wait()
        self._running = step, report

    def wait(self) -> None:
        if self._running is None:
            return
        (step, report), self._running = jax.device_get(self._running), None
        self._videos += len(report.faulty)
        if not report.applied:
            self._skip(step, report.faulty)
            return
        self.tally.streak.clear()
        self.tally.summed_steps += 1
        for name, value in report.scalars.items():
            self.tally.sums[name] = self.tally.sums.get(name, 0.0) + float(value)

    def take_means(self) -> dict[str, float]:
        """Returns the means over the steps that were applied since the last call."""
        self.wait()
        tally = self.tally
        means = {name: total / tally.summed_steps for name, total in tally.sums.items()}
        tally.sums, tally.summed_steps = {}, 0
        return means | {
            "skipped_steps": tally.skipped_steps,
            "videos_per_second": self._videos / (time.perf_counter() - self._since),
            "peak_host_gib": peak_host_memory() / 2**30,
        }

    def _skip(self, step: int, faulty: np.ndarray) -> None:
        videos = self._videos_of(step - 1)
        # A gradient can fail where every loss is finite, and then any video may be the cause.
        suspects = [videos[place] for place in np.flatnonzero(faulty)] or videos
        self.tally.skipped_steps += 1
        self.tally.streak.append(suspects[:_MOST_NAMED])
        if len(self.tally.streak) < self._max_skipped:
            _log.info("Skipped step %d, which is not finite: %s", step, _named(suspects))
            return
        raise UserError(
            f"The loss or a gradient was not finite in {len(self.tally.streak)} steps in a row, up "
            f"to step {step}. The videos: {_named([v for s in self.tally.streak for v in s])}. "
            "Check them, or train with a lower optimizer.learning_rate."
        )


def _named(videos: list[str]) -> str:
    unique = list(dict.fromkeys(videos))
    return ", ".join(unique[:_MOST_NAMED]) + (" and others" if len(unique) > _MOST_NAMED else "")
