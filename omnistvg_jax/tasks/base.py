"""What a task provides. Only `init`, `loss` and `infer` are traced."""

import dataclasses
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import storage
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.splits import Split, Summary
from omnistvg_jax.structs import Batch, Gather, Params

# What a task fits to its training split, such as a vocabulary. It is saved with the run as JSON.
Assets = dict[str, Any]
# Runs the model. It takes (tag, one example's inputs) and gives (tag, outputs), in any order.
Forward = Callable[[Iterable[tuple[Any, Any]]], Iterator[tuple[Any, Any]]]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    annotations: dict[str, Any]
    predictions: dict[str, Any]
    scores: dict[str, Any]
    headline: dict[str, Any]  # The few scores that training logs; None where one is undefined.
    table: str


class Task(Protocol):
    # Patterns of parameters that no config can train.
    constants: tuple[str, ...]

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        """With no assets, only the methods that need no data work."""

    @staticmethod
    def check(config: ConfigDict) -> None:
        """Refuses a config that cannot work."""

    @staticmethod
    def locate_weights(config: ConfigDict) -> dict[str, pathlib.Path]:
        """Finds or downloads the pretrained files, or says where to get them."""

    @staticmethod
    def fit_assets(config: ConfigDict, train: Split, inherited: Assets | None = None) -> Assets:
        """Also refuses a training split whose labels the model cannot take.

        A run that starts from another's weights has to keep that run's assets, `inherited`.
        """

    def init(self, key: jax.Array) -> Params:
        """Returns random parameters."""

    def pretrained(self, expected: Params) -> Params:
        """Returns those of the parameters that start from pretrained weights."""

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Returns the weighted terms of each video's loss, [B] each."""

    def infer(self, params: Params, inputs: Any) -> Any:
        """Returns the outputs that predictions are made from."""

    def random_batch(self, rng: np.random.Generator, videos: int, frames: int) -> Batch:
        """Returns a training batch of noise, with its places."""

    def random_inputs(self, rng: np.random.Generator, videos: int, frames: int) -> Any:
        """Returns inference's inputs, of noise."""

    def token_length(self, summaries: Sequence[Summary]) -> int:
        """Returns the length to which these sentences are padded, or refuses one as too long."""

    def draw_window(self, summary: Summary, rng: np.random.Generator) -> slice:
        """Chooses the frames of a record that one training step sees."""

    def training_example(
        self,
        record: dict[str, Any],
        summary: Summary,
        window: slice,
        rng: np.random.Generator,
        frames: int,
        tokens: int,
    ) -> Batch:
        """Returns one augmented example, padded to `frames` and `tokens`, with no batch axis."""

    @staticmethod
    def published_data(data: ConfigDict) -> ConfigDict:
        """Returns the data settings of the authors' test procedure."""

    def predict(
        self, split: Split, forward: Forward, *, as_published: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Yields each record's key and prediction, in any order."""

    def score(
        self, split: Split, predictions: dict[str, Any], *, as_published: bool = False
    ) -> Evaluation:
        """Scores the predictions of a whole split."""

    def write_results(
        self,
        folder: storage.Path,
        evaluation: Evaluation,
        split: Split,
        notes: Sequence[str],
        history: list[dict[str, float]],
    ) -> None:
        """Writes the predictions and `report.html`."""
