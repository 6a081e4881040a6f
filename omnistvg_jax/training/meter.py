"""Averages the training metrics, counts the examples lost to NaN, and estimates the finish time."""

import dataclasses
import datetime
import logging
import math
import time
from collections.abc import Iterable

import numpy as np

from omnistvg_jax.core.devices import peak_host_memory
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.training.batch_sampler import BatchSampler
from omnistvg_jax.training.nonfinite import StepResult
from omnistvg_jax.training.step_statistics import SQUARED_GRADIENT, VARIANCE

_log = logging.getLogger(__name__)
_MAX_LISTED = 32  # The number of videos that a message names.
_GRACE_STEPS = 20  # `data.max_skipped` applies as if at least this many steps had run.
_TIMED_STEPS = 20  # The finish time is estimated after this many steps that did not compile.
_VIDEOS_AHEAD = 32_000  # The estimate takes the mean length of this many videos.
_NOISE_DECAY = 0.9  # For each measurement, in the moving averages whose ratio is the noise scale.


class NonFiniteError(UserError):
    """Too many steps or examples were not finite for the run to go on."""


@dataclasses.dataclass
class RunningTotals:
    """Saved with each checkpoint, so that a resumed run logs what an uninterrupted one would."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    maxima: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_steps: int = 0
    skipped_steps: int = 0
    dropped_videos: int = 0  # How often a video was left out of a step that was then applied.
    # The suspected videos of each step that was skipped since the last applied one.
    streak: list[list[str]] = dataclasses.field(default_factory=list)
    statistics: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # Not yet logged.
    noise_averages: dict[str, float] = dataclasses.field(default_factory=dict)


class TrainingMeter:
    """Its methods count steps from 1."""

    def __init__(
        self, totals: RunningTotals, sampler: BatchSampler, config: Recipe, steps: int
    ) -> None:
        self._totals, self._sampler, self._config, self._steps = totals, sampler, config, steps
        self._bad_videos: dict[str, None] = {}  # An ordered set.
        self._compiled_lengths: set[int] = set()
        self._timings: list[tuple[float, float]] = []  # The mean frames and the seconds of a step.
        self._last_step_time = 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._videos = time.perf_counter(), 0

    def add(self, step: int, result: StepResult, statistics: dict[str, float]) -> None:
        totals, size = self._totals, self._sampler.batch_size
        self._videos += size
        for name, measured in statistics.items():
            totals.statistics.setdefault(name, []).append(measured)
            if name in (VARIANCE, SQUARED_GRADIENT):  # Their bias towards 0 cancels in the ratio.
                old = totals.noise_averages.get(name, 0.0)
                totals.noise_averages[name] = _NOISE_DECAY * old + (1 - _NOISE_DECAY) * measured
        if result.metrics.applied:
            totals.streak.clear()
            totals.summed_steps += 1
            for name, value in result.metrics.scalars.items():
                # Means were divided by the full batch size, dropped videos included.
                is_mean = name.startswith(("loss", "metrics/"))
                scalar = float(value) * (size / (size - len(result.dropped)) if is_mean else 1)
                totals.sums[name] = totals.sums.get(name, 0.0) + scalar
                if name.startswith(("loss", "gradient_norm")):
                    totals.maxima[name] = max(totals.maxima.get(name, scalar), scalar)
        if result.cause:
            self._count_nonfinite(step, result)

    def take_means(self) -> dict[str, float]:
        """Returns the means and maxima over the steps that were applied since the last call."""
        totals = self._totals
        means = {name: total / totals.summed_steps for name, total in totals.sums.items()}
        means |= {f"max/{name}": value for name, value in totals.maxima.items()}
        means |= {name: float(np.mean(values)) for name, values in totals.statistics.items()}
        if VARIANCE in means and (averages := totals.noise_averages)[SQUARED_GRADIENT] > 0:
            means["noise/scale"] = averages[VARIANCE] / averages[SQUARED_GRADIENT]
        if self._config.train.double_batch_at:
            means["batch_size"] = self._sampler.batch_size
        totals.sums, totals.maxima, totals.statistics, totals.summed_steps = {}, {}, {}, 0
        return means | {
            "skipped_steps": totals.skipped_steps,
            "dropped_videos": totals.dropped_videos,
            "videos_per_second": self._videos / (time.perf_counter() - self._since),
            "peak_host_gib": peak_host_memory() / 2**30,
        }

    def estimate_finish(self, step: int, accumulate: int) -> str | None:
        """Times the step that has just ended. Returns a message once, when enough are timed."""
        if len(self._timings) == _TIMED_STEPS or step == self._steps:
            return None
        frames, now = self._sampler.microbatch_frames(step - 1, accumulate), time.monotonic()
        if self._compiled_lengths.issuperset(frames):
            self._timings.append((float(np.mean(frames)), now - self._last_step_time))
        self._compiled_lengths.update(frames)
        self._last_step_time = now
        if len(self._timings) < _TIMED_STEPS:
            return None
        timed_frames, timed_seconds = np.sum(self._timings, axis=0)
        ahead = range(step, self._steps)[: math.ceil(_VIDEOS_AHEAD / self._sampler.batch_size)]
        mean_frames = np.mean([self._sampler.microbatch_frames(n, accumulate) for n in ahead])
        seconds = timed_seconds / timed_frames * mean_frames
        seen, total = map(self._config.train.examples_after, (step, self._steps))
        left = datetime.timedelta(
            seconds=round(seconds * (total - seen) / self._sampler.batch_size)
        )
        end = f"{(datetime.datetime.now() + left).astimezone():%Y-%m-%d %H:%M %Z}"
        return f"At {seconds:.3g} s a step, training ends in {left}, at about {end}."

    def _count_nonfinite(self, step: int, result: StepResult) -> None:
        """Names the videos that were not finite, and stops the run if there are too many."""
        totals, cause, size = self._totals, result.cause, self._sampler.batch_size
        keys = [crop.summary.key for crop in self._sampler.step(step - 1)[0]]
        if result.metrics.applied:
            videos = [keys[index] for index in result.dropped]
            totals.dropped_videos += len(videos)
            if new := [video for video in videos if video not in self._bad_videos]:
                message = "Left out of step %d, and of any later one in which %s is not finite: %s"
                _log.warning(message, step, cause, _listed(new))
        else:  # If every loss is finite and only a gradient is not, any video may be the cause.
            videos = [keys[index] for index in np.flatnonzero(result.metrics.nonfinite)] or keys
            totals.skipped_steps += 1
            totals.streak.append(videos[:_MAX_LISTED])
            message = "Skipped step %d, in which %s is not finite: %s"
            _log.warning(message, step, cause, _listed(videos))
        self._bad_videos |= dict.fromkeys(videos)
        if len(totals.streak) >= self._config.train.max_skipped:
            raise NonFiniteError(
                f"{cause} was not finite in {len(totals.streak)} steps in a row, up to step "
                f"{step}. The videos: {_listed(v for s in totals.streak for v in s)}. Check them, "
                "or train with a lower optimizer.learning_rate."
            )
        seen, limit = self._config.train.examples_after(step), self._config.data.max_skipped
        # If the batch grows, a skipped step counts as one of the mean size.
        lost = totals.dropped_videos + seen * totals.skipped_steps // step
        if lost > limit * max(seen, size * min(_GRACE_STEPS, self._steps)):
            raise NonFiniteError(
                f"Up to step {step}, {lost} of {seen} examples were left out because "
                f"{cause} was not finite. That is more than the fraction data.max_skipped={limit}. "
                f"The videos: {_listed(self._bad_videos)}."
            )


def _listed(videos: Iterable[str]) -> str:
    unique = list(dict.fromkeys(videos))
    return ", ".join(unique[:_MAX_LISTED]) + (" and others" if len(unique) > _MAX_LISTED else "")
