"""TubeDETR behind the `Model` interface."""

import dataclasses
import functools
import pathlib
from typing import Any, Self

import numpy as np
from PIL import Image

from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language.phrases import find_phrases
from omnistvg_jax.models.base import WindowOutputs
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.omnitube.config import TubeConfig
from omnistvg_jax.models.omnitube.tubes import TubeModel
from omnistvg_jax.models.tubedetr import weights
from omnistvg_jax.models.tubedetr.weights import TubeDetrWeights
from omnistvg_jax.networks.precision import block_spec
from omnistvg_jax.networks.structs import TubeInputs
from omnistvg_jax.networks.tubedetr import TubeDetr, TubeDetrLoss, TubeDetrNetworkConfig
from omnistvg_jax.pipelines.records import TubeSample


class TubeDetrConfig(TubeConfig):
    model: TubeDetrNetworkConfig
    weights: TubeDetrWeights
    loss: TubeDetrLoss


@dataclasses.dataclass(frozen=True, eq=False)
class TubeDetrModel(TubeModel):
    NAME = "TubeDETR."
    config: TubeDetrConfig

    def __post_init__(self) -> None:
        """The authors' checkpoints were trained on sentences with their capitals."""
        if self.config.weights.pretrained and self.config.weights.tubedetr:
            object.__setattr__(self, "assets", dataclasses.replace(self.assets, cased=True))

    @functools.cached_property
    def network(self) -> TubeDetr:
        return TubeDetr(self.config.model, block_spec(self.config.model), self.num_classes)

    def locate_weights(self) -> dict[str, pathlib.Path]:
        return weights.locate(self.config.weights)

    def pretrained(self) -> Params:
        return weights.load(self.config.weights, self.shapes, self.config.model.num_queries)

    def fit(self, train: Any, read: Any, *, inherit: bool) -> Self:
        if self.config.model.resolution:
            raise UserError("Training needs frames of one size: pass --config.model.resolution=0.")
        return super().fit(train, read, inherit=inherit)

    def inputs(self, sample: TubeSample, window: slice, frames: int, tokens: int) -> TubeInputs:
        inputs = super().inputs(sample, window, frames, tokens)
        if not (resolution := self.config.model.resolution):
            return inputs
        size, linear = resized(sample.size, resolution), Image.Resampling.BILINEAR
        pictures = [Image.fromarray(frame).resize(size, linear) for frame in inputs.frames]
        return inputs.replace(frames=np.stack([np.asarray(picture) for picture in pictures]))

    def decode(
        self, sample: TubeSample, windows: WindowOutputs, options: DecodeOptions
    ) -> Grounding:
        """With no word head, the tube is given the sentence's first object phrase."""
        prediction = super().decode(sample, windows, options)
        if self.config.model.num_queries > 1 or not (phrases := find_phrases(sample.caption)):
            return prediction
        name: Any = {"position_id": phrases[0].position, "phrase": phrases[0].text}
        return prediction.with_occurrences(
            dataclasses.replace(one, tubes=tuple(dataclasses.replace(t, **name) for t in one.tubes))
            for one in prediction.occurrences
        )


def resized(size: tuple[int, int], resolution: int) -> tuple[int, int]:
    """The shorter side gets `resolution`, or less if the longer would pass five thirds of that."""
    short, long, most = min(size), max(size), round(5 * resolution / 3)
    side = round(most * short / long) if long / short * resolution > most else resolution
    width, height = (max(side, 1) * length // short for length in size)
    return width, height
