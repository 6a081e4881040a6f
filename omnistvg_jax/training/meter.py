"""What the trainer remembers between steps, besides the arrays."""

import dataclasses
import logging
import time
from collections.abc import Callable

import numpy as np

from omnistvg_jax.core.devices import peak_host_memory
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.training.nonfinite import StepResult

_log = logging.getLogger(__name__)
_MOST_NAMED = 32
_FEWEST_STEPS = 20  # The share that was lost is judged as if at least so many had run.


@dataclasses.dataclass
class RunningTotals:
    """It is saved with each checkpoint, so that a resumed run logs what an unbroken one would."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_steps: int = 0
    skipped_steps: int = 0
    dropped_videos: int = 0  # From the steps that were applied. Each time counts.
    streak: list[list[str]] = dataclasses.field(default_factory=list)  # Each skip's suspects.


class TrainingMeter:
    def __init__(
        self,
        tally: RunningTotals,
        videos_of: Callable[[int], list[str]],
        config: Recipe,
        steps: int,
    ) -> None:
        self.tally, self._videos_of, self._config, self._steps = tally, videos_of, config, steps
        self._named: dict[str, None] = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._videos = time.perf_counter(), 0

    def add(self, step: int, outcome: StepResult) -> None:
        report, size = outcome.report, self._config.train.batch_size
        self._videos += size
        if not report.applied:
            self._skip(step, outcome)
            return
        self.tally.streak.clear()
        self.tally.summed_steps += 1
        for name, value in report.scalars.items():
            # The terms are means over the whole batch.
            factor = size / (size - len(outcome.dropped)) if name.startswith("loss") else 1
            self.tally.sums[name] = self.tally.sums.get(name, 0.0) + factor * float(value)
        if outcome.dropped:
            self._drop(step, outcome)

    def take_means(self) -> dict[str, float]:
        """Returns the means over the steps that were applied since the last call."""
        tally = self.tally
        means = {name: total / tally.summed_steps for name, total in tally.sums.items()}
        tally.sums, tally.summed_steps = {}, 0
        return means | {
            "skipped_steps": tally.skipped_steps,
            "dropped_videos": tally.dropped_videos,
            "videos_per_second": self._videos / (time.perf_counter() - self._since),
            "peak_host_gib": peak_host_memory() / 2**30,
        }

    def _drop(self, step: int, outcome: StepResult) -> None:
        videos = self._videos_of(step - 1)
        dropped = [videos[place] for place in outcome.dropped]
        self.tally.dropped_videos += len(dropped)
        if new := [video for video in dropped if video not in self._named]:
            said = "Left out of step %d, and of any later one in which %s is not finite: %s"
            _log.warning(said, step, outcome.fault, _named(new))
        self._check_share(step, dropped, outcome.fault)

    def _skip(self, step: int, outcome: StepResult) -> None:
        videos, fault = self._videos_of(step - 1), outcome.fault
        # A gradient can fail where every loss is finite, and then any video may be the cause.
        suspects = [videos[place] for place in np.flatnonzero(outcome.report.nonfinite)] or videos
        self.tally.skipped_steps += 1
        self.tally.streak.append(suspects[:_MOST_NAMED])
        if len(self.tally.streak) >= self._config.train.max_skipped:
            raise UserError(
                f"{fault} was not finite in {len(self.tally.streak)} steps in a row, up to step "
                f"{step}. The videos: {_named([v for s in self.tally.streak for v in s])}. Check "
                "them, or train with a lower optimizer.learning_rate in another --workdir."
            )
        _log.warning(
            "Skipped step %d, in which %s is not finite: %s", step, fault, _named(suspects)
        )
        self._check_share(step, suspects, fault)

    def _check_share(self, step: int, videos: list[str], fault: str) -> None:
        self._named |= dict.fromkeys(videos)
        tally, size, most = self.tally, self._config.train.batch_size, self._config.data.max_skipped
        lost = tally.dropped_videos + size * tally.skipped_steps
        if lost > most * size * max(step, min(_FEWEST_STEPS, self._steps)):
            raise UserError(
                f"Up to step {step}, {lost} of {size * step} examples were not learned from, more "
                f"than the share data.max_skipped={most}, because {fault} was not finite. The "
                f"videos: {_named(list(self._named))}."
            )


def _named(videos: list[str]) -> str:
    unique = list(dict.fromkeys(videos))
    return ", ".join(unique[:_MOST_NAMED]) + (" and others" if len(unique) > _MOST_NAMED else "")
