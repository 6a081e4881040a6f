"""Says when training will end, once its steps are steady."""

import datetime
import time

from omnistvg_jax.training.batch_sampler import BatchSampler

_STEPS = 20
_SAMPLED = 1000  # Of the steps to come, for their mean length.


class Forecast:
    """A step's time is taken to grow with its frames."""

    def __init__(self, schedule: BatchSampler, steps: int) -> None:
        self._schedule, self._steps = schedule, steps
        self._compiled: set[int] = set()
        self._timed: list[tuple[int, float]] = []
        self._last = (0, 0.0)

    def note(self, step: int) -> str:
        """Follows the start of each step, counted from 1. It returns the forecast once."""
        if len(self._timed) == _STEPS:
            return ""
        (before, since), frames = self._last, self._schedule.step(step - 1)[1]
        self._last = frames, time.monotonic()
        if before and frames in self._compiled:
            self._timed.append((before, self._last[1] - since))
        self._compiled.add(frames)
        return self._text(step) if len(self._timed) == _STEPS and step < self._steps else ""

    def _text(self, step: int) -> str:
        coming = [self._schedule.step(n)[1] for n in range(step, self._steps)[:_SAMPLED]]
        frames, seconds = map(sum, zip(*self._timed, strict=True))
        each = seconds / frames * sum(coming) / len(coming)
        left = datetime.timedelta(seconds=round(each * (self._steps - step)))
        end = (datetime.datetime.now() + left).astimezone()
        return f"At {each:.3g} s a step, training ends in {left}, at about {end:%Y-%m-%d %H:%M %Z}."
