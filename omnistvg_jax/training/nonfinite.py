"""Runs the steps. One that is not finite is run again without the videos that cause it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

import jax
import numpy as np

from omnistvg_jax.core.arrays import Batch, Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.parallel import TrainStep
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import StepMetrics

_SOUGHT = 4  # A search has the trials to find about this many videos.


@dataclasses.dataclass(frozen=True)
class StepResult:
    report: StepMetrics  # On the host.
    dropped: list[int]  # The places of the videos that were left out.
    fault: str  # What was not finite with them, if anything.


class StepRunner:
    """It waits for each step, with the next one's first microbatch already on the devices."""

    def __init__(
        self, step: TrainStep, loader: Loader, devices: Devices, places: np.ndarray, frozen: Params
    ) -> None:
        """`places` are this host's, [microbatches, rows]."""
        self._step, self._loader, self._devices = step, loader, devices
        self._places, self._frozen, self._size = places, frozen, loader.sampler.batch_size
        self._ahead: list[Batch] = []

    def __call__(
        self, state: TrainState, number: int, stream: Iterator[Batch]
    ) -> tuple[TrainState, StepResult]:
        """`number` counts from 0. All hosts see the same reports, and so do the same."""
        microbatches = map(self._step.put, stream)
        own = itertools.chain(self._ahead, microbatches)
        state, report = self._step(state, self._frozen, itertools.islice(own, len(self._places)))
        self._ahead = list(itertools.islice(microbatches, 1))
        if (report := jax.device_get(report)).applied:
            return state, StepResult(report, [], "")
        again = state.replace(step=self._devices.put(np.int32(number)))

        def is_finite(kept: Collection[int]) -> bool:
            with self._only(kept, number) as batches:
                return self._step.is_finite(again, self._frozen, batches)

        if not (kept := sound(self._size, np.flatnonzero(report.nonfinite).tolist(), is_finite)):
            return state, StepResult(report, [], _fault(report))
        with self._only(kept, number) as batches:
            state, second = self._step(again, self._frozen, batches)
        dropped = sorted(set(range(self._size)) - kept)
        return state, StepResult(jax.device_get(second), dropped, _fault(report))

    @contextlib.contextmanager
    def _only(self, kept: Collection[int], number: int) -> Iterator[Iterator[Batch]]:
        places = np.where(np.isin(self._places, list(kept)), self._places, np.int32(-1))
        with contextlib.closing(self._loader.batches(number, number + 1, places, min(kept))) as own:
            yield map(self._step.put, own)


def sound(size: int, suspects: list[int], is_finite: Callable[[set[int]], bool]) -> set[int]:
    """Returns the places of the videos that give a finite step, or none if the search fails.

    A video's own loss need not show the fault: only a gradient may fail, or a loss that compares
    videos may spoil them all. Then halves of the batch are tried, and halves of those that fail.
    """
    if (rest := set(range(size)) - set(suspects)) and suspects and is_finite(rest):
        return rest
    failed, kept, trials = [list(range(size))], set(), 2 * _SOUGHT * size.bit_length()
    while failed and trials > 0:
        if len(group := failed.pop()) > 1:
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                trials -= 1
                if is_finite(set(half)):
                    kept.update(half)
                else:
                    failed.append(half)
    return set() if any(len(group) > 1 for group in failed) else kept


def _fault(report: StepMetrics) -> str:
    names = [name for name, x in report.scalars.items() if "/" in name and not np.isfinite(x)]
    return ", ".join([name for name in names if name.startswith("loss/")] or names) or "the loss"
