"""What training measures with its weights held fixed: scores, the loss, and drawn predictions."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

from omnistvg_jax.core import hosts
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report import preview
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.batch_sampler import OrderedSampler
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.parallel import TrainStep
from omnistvg_jax.training.predictor import SplitPredictor

_CALIBRATION_RECORDS = 500  # Without a validation split, this many training records are used.
_DRAWN_RECORDS = 4


@dataclasses.dataclass(frozen=True)
class Weights:
    trained: Params  # The raw weights or their moving average, as inference will use them.
    frozen: Params
    step: jax.Array


class Validator:
    def __init__(
        self,
        task: Task,
        train_step: TrainStep,
        predictor: SplitPredictor,
        indices: np.ndarray,
        size: int,
    ) -> None:
        """`indices`, [microbatches, rows], are this host's part of the `size` videos of a step."""
        self._task, self._train_step = task, train_step
        self._predictor, self._indices, self._size = predictor, indices, size

    def predict(
        self, weights: Weights, split: Split
    ) -> tuple[dict[str, Grounding], Calibration | None]:
        """Fits the model's score calibration, if any, and returns the calibrated predictions."""
        predictions = self._predictor(weights.trained | weights.frozen, split)
        if not (prior := self._task.model.calibration()):
            return predictions, None
        calibration = prior.fitted(self._task.ground_truth(split), predictions)
        return {key: calibration(one) for key, one in predictions.items()}, calibration

    def calibrate_on_training_videos(self, weights: Weights, train: Split) -> Calibration | None:
        stride = math.ceil(len(train.summaries) / _CALIBRATION_RECORDS)
        return self.predict(weights, train.subset(train.summaries[::stride], skipped={}))[1]

    def losses(self, weights: Weights, split: Split) -> dict[str, float | None]:
        """Returns the mean of each loss term over the split, without augmentation or dropout."""
        task, size = self._task, self._size
        if not (labelled := [s for s in split.summaries if task.has_labels(split.subset([s]))]):
            return {}
        sampler = OrderedSampler(labelled, size, task.config.data.buckets)
        loader = Loader(task.without_augmentation(), split, sampler)
        sums: dict[str, float] = collections.defaultdict(float)
        for step in range(math.ceil(len(labelled) / size)):
            indices = np.where(self._indices < len(labelled) - step * size, self._indices, -1)
            with contextlib.closing(loader.batches(step, step + 1, indices)) as batches:
                arguments = weights.trained, weights.frozen, weights.step
                terms = self._train_step.losses(*arguments, map(self._train_step.put, batches))
            for name, mean in jax.device_get(terms).items():
                sums[name] += float(mean) * size / len(labelled)
        return {name: mean if math.isfinite(mean) else None for name, mean in sums.items()}

    def drawings(
        self,
        weights: Weights,
        split: Split,
        predictions: dict[str, Grounding] | None,
        calibration: Calibration | None,
    ) -> dict[str, np.ndarray]:
        """Draws the same few records each time. It predicts them if `predictions` is None."""
        summaries = split.summaries[:: math.ceil(len(split.summaries) / _DRAWN_RECORDS)]
        if predictions is None:
            params = weights.trained | weights.frozen
            predictions = self._predictor(params, split, calibration, summaries=summaries)

        def draw() -> Iterator[tuple[str, np.ndarray]]:
            for summary in summaries if hosts.is_first() else ():
                example = self._task.read_labelled(split, summary, slice(0, summary.length))
                yield (
                    f"{split.name}/{summary.key}",
                    preview.draw(*example, predictions[summary.key]),
                )

        with hosts.synchronized():
            return dict(draw())
