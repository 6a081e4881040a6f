"""Runs training steps. A step that gives NaN or infinity is repeated without the bad videos."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from omnistvg_jax.core.arrays import Batch, Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.training import diagnosis
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.parallel import TrainStep
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import StepMetrics

_MAX_BAD_VIDEOS = 4  # Bisection gets enough trials to find about this many in a batch.


@dataclasses.dataclass(frozen=True)
class StepResult:
    metrics: StepMetrics  # Copied to the host.
    dropped: Sequence[int] = ()  # The batch indices of the videos that were left out.
    cause: str = ""  # The terms that were not finite, if any.


class StepRunner:
    """Every host sees the same metrics, so all hosts take the same branches."""

    def __init__(
        self,
        step: TrainStep,
        loader: Loader,
        devices: Devices,
        indices: np.ndarray,
        frozen: Params,
        on_failure: Callable[[int, Params, Sequence[int], str], None],
    ) -> None:
        """`indices`, [microbatches, rows], are this host's part of the global batch.

        `on_failure` gets the step counted from 1, its weights, the bad videos and an explanation.
        It is not called again for the same videos, or for the later ones of consecutive failures.
        """
        self._on_failure, self._is_in_streak = on_failure, False
        self._reported: set[str] = set()
        self._train_step, self._loader, self._devices = step, loader, devices
        self._indices, self._frozen, self._size = indices, frozen, loader.sampler.batch_size
        self._prefetched: list[Batch] = []

    def __call__(
        self,
        state: TrainState,
        step: int,
        batches: Iterator[Batch],
        on_gradients: Callable[[Params], None] | None = None,
    ) -> tuple[TrainState, StepResult]:
        """Runs `step`, counted from 0, and meanwhile sends the next microbatch to the devices."""
        train_step, frozen = self._train_step, self._frozen
        stream = itertools.chain(self._prefetched, map(train_step.put, batches))
        microbatches = itertools.islice(stream, len(self._indices))
        state, metrics = train_step(state, frozen, microbatches, on_gradients)
        self._prefetched = list(itertools.islice(stream, 1))
        if (metrics := jax.device_get(metrics)).applied:
            self._is_in_streak = False
            return state, StepResult(metrics)
        rewound, cause = state.replace(step=self._devices.put(np.int32(step))), _cause(metrics)

        def is_finite(videos: set[int]) -> bool:
            return train_step.is_finite(rewound, frozen, self._reload(step, videos))

        suspects = np.flatnonzero(metrics.nonfinite).tolist()
        kept = find_finite_videos(self._size, suspects, is_finite)
        dropped = sorted(set(range(self._size)) - kept)
        keys = {self._loader.sampler.step(step)[0][index].summary.key for index in dropped}
        if not (keys <= self._reported if kept else self._is_in_streak):
            self._report(rewound, step, metrics, dropped if kept else suspects)
        self._reported, self._is_in_streak = self._reported | keys if kept else set(), not kept
        if not kept:
            return state, StepResult(metrics, cause=cause)
        state, metrics = train_step(rewound, frozen, self._reload(step, kept))
        return state, StepResult(jax.device_get(metrics), dropped, cause)

    def independent_gradients(self, state: TrainState, step: int) -> Params:
        """Returns the gradients for the videos of another `step`, with other dropout masks."""
        frozen, batch = self._frozen | state.model_state, self._reload(step, set(range(self._size)))
        train_step = self._train_step.with_other_dropout()
        return train_step.gradients(state.params, frozen, state.step, batch).gradients

    def _report(self, state: TrainState, step: int, metrics: StepMetrics, bad: list[int]) -> None:
        frozen, batch = self._frozen | state.model_state, self._reload(step, set(range(self._size)))
        flags = self._train_step.find_nonfinite(state.params, frozen, state.step, batch)
        explanation = diagnosis.explain(jax.device_get(flags), metrics.scalars)
        self._on_failure(step + 1, state.params | frozen, bad, explanation)

    def _reload(self, step: int, videos: set[int]) -> Iterator[Batch]:
        """Yields the step's microbatches again, with padding in place of all other videos."""
        indices = np.where(np.isin(self._indices, list(videos)), self._indices, np.int32(-1))
        return map(self._train_step.put, self._loader.batches(step, step + 1, indices, min(videos)))


def find_finite_videos(
    batch_size: int, suspects: list[int], is_finite: Callable[[set[int]], bool]
) -> set[int]:
    """Returns the indices of the videos that give a finite step, or none if the search fails.

    The `suspects` are the videos whose loss is not finite. They can mislead: only a gradient may
    be bad, or a contrastive loss may spread one NaN to all videos. We then bisect the batch.
    """
    if (others := set(range(batch_size)) - set(suspects)) and suspects and is_finite(others):
        return others
    failed, kept = [list(range(batch_size))], set()
    trials_left = 2 * _MAX_BAD_VIDEOS * batch_size.bit_length()
    while failed and trials_left > 0:
        if len(group := failed.pop()) > 1:
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                trials_left -= 1
                if is_finite(set(half)):
                    kept.update(half)
                else:
                    failed.append(half)
    return set() if any(len(group) > 1 for group in failed) else kept


def _cause(metrics: StepMetrics) -> str:
    terms = [n for n, x in metrics.scalars.items() if n.startswith("loss/") and not np.isfinite(x)]
    return ", ".join(terms) or "the gradient"
