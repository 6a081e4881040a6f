"""The interface of a task: reading prepared records, and scoring predictions on them."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, Literal, Self

import numpy as np
from etils import epy

from omnistvg_jax.core import storage
from omnistvg_jax.core.recipe import DataConfig
from omnistvg_jax.core.typed import validate
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.preprocessing import Sample
from omnistvg_jax.pipelines.holdout import SeenVideos
from omnistvg_jax.pipelines.splits import Split

with epy.lazy_imports():  # TFDS is slow to import, and `bench` does not need it.
    from omnistvg_jax.pipelines import sources


@dataclasses.dataclass(frozen=True)
class Evaluation:
    annotations: dict[str, Any]  # As the task's format holds them.
    predictions: dict[str, Grounding]
    scores: dict[str, Any]  # As metrics.json holds them.
    headline: dict[str, Any]  # The few scores that training logs; None where one is undefined.
    table: str


class Task(abc.ABC):
    LONG_VIDEOS: ClassVar[str] = "windows"  # The default of `--long-videos`.
    SCORES: ClassVar[tuple[str, ...]]  # The metrics that `train.best_by` may name.

    def __init__(self, model: Model) -> None:
        self.model, self.config = model, model.config
        validate("config.train.best_by", self.config.train.best_by, Literal[*self.SCORES])

    def data(self) -> DataConfig:
        """Returns the settings with which its data is prepared."""
        return self.config.data

    @property
    def shares_videos(self) -> bool:
        """Tells whether the protocol also scores records whose video is in the training split."""
        return False

    def has_labels(self, split: Split) -> bool:
        return True

    def open(self, name: str, long_videos: str, seen: SeenVideos | None = None) -> Split:
        """Opens a split to be scored. For "windows", long videos keep their full frame rate."""
        opener = sources.open_split if long_videos == "thin" else sources.open_with_all_frames
        return opener(self.data(), name, seen)

    def fitted(self, train: Split, *, inherit: bool = False) -> Self:
        read = functools.partial(self.read_sample, train)
        return type(self)(self.model.fit(train, read, inherit=inherit))

    @abc.abstractmethod
    def read_sample(self, split: Split, summary: Any) -> Sample:
        """Reads a record's video and sentence, and nothing else."""

    @abc.abstractmethod
    def sample_window(self, summary: Any, rng: np.random.Generator) -> slice:
        """Draws a temporal crop: the record's sampled frames that one training step sees."""

    @abc.abstractmethod
    def read_labelled(self, split: Split, summary: Any, window: slice) -> tuple[Sample, Any]:
        """Reads the sample and the labels within a window."""

    @abc.abstractmethod
    def score(self, split: Split, predictions: dict[str, Grounding]) -> Evaluation:
        """Scores the predictions of a whole split."""

    def ground_truth(self, split: Split) -> dict[str, Annotation]:
        """Returns the labels to which a model's `calibration` is fitted."""
        raise NotImplementedError

    @abc.abstractmethod
    def digest(self, evaluation: Evaluation) -> str:
        """Hashes the annotations, independently of their file and their order."""

    def scores_by_record(self, evaluation: Evaluation) -> dict[str, float]:
        """Returns the scores whose mean is `train.best_by`. Only `WORKS_UNTRAINED` needs them."""
        return {}

    @abc.abstractmethod
    def write_predictions(self, folder: storage.Path, evaluation: Evaluation) -> None: ...

    @abc.abstractmethod
    def read_predictions(self, folder: storage.Path, split: Split) -> dict[str, Grounding]:
        """Returns what `write_predictions` wrote, in the form that `score` takes."""
