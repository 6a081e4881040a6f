"""OmniTube behind the `Model` interface."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import numpy as np

from omnistvg_jax.core import user_code
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.omnitube import weights
from omnistvg_jax.models.omnitube.config import OmniTubeConfig
from omnistvg_jax.models.omnitube.tubes import TubeModel
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.omnitube.model import REPLACEABLE_PARTS, OmniTube
from omnistvg_jax.networks.regions import FIXED_ANCHORS
from omnistvg_jax.pipelines.records import TubeSample, TubeSummary
from omnistvg_jax.pipelines.splits import Split


class OmniTubeModel(TubeModel):
    NAME = "OmniTube."
    SLOTS = (*TubeModel.SLOTS, "network", *REPLACEABLE_PARTS)
    CONSTANTS = (*TubeModel.CONSTANTS, FIXED_ANCHORS)
    config: OmniTubeConfig

    @functools.cached_property
    def network(self) -> nn.Module:
        model = self.config.model
        arguments = model, precision.block_spec(model), self.num_classes
        replaced = {
            part: code for part in REPLACEABLE_PARTS if (code := user_code.bind(self.config, part))
        }
        if not (network_class := user_code.bind(self.config, "network")):
            return OmniTube(*arguments, replaced=replaced)
        if replaced:
            raise UserError(
                f"config.code.{min(replaced)} would not be used beside config.code.network."
            )
        return network_class(*arguments)

    def locate_weights(self) -> dict[str, pathlib.Path]:
        return weights.locate(self.config)

    def _is_pretrained(self, part: str) -> bool:
        files = self.config.weights
        if part == "motion":
            return not self.config.model.use_motion or bool(files.pretrained and files.motion)
        return bool(files.pretrained and (files.mdetr or getattr(files, part)))

    def pretrained(self) -> Params:
        """A part that `config.code` replaces starts from random weights."""
        fitted = {FIXED_ANCHORS: np.array(self.assets.anchors, "f")} if self.assets.anchors else {}
        shipped = {p: x for p, x in self.shapes.items() if p.split("/")[0] not in self.config.code}
        return weights.load(self.config, shipped) | fitted

    def fit(
        self, train: Split[TubeSummary], read: Callable[[Any], TubeSample], *, inherit: bool
    ) -> Self:
        fitted, model = super().fit(train, read, inherit=inherit), self.config.model
        if inherit or model.temporal_decoder != "regions":
            return fitted
        spans = np.array([(np.arange(2) + s.span) / s.length for s in train.summaries])
        anchors = model.regions.fit(spans, self.config.seed)
        return dataclasses.replace(
            fitted, assets=dataclasses.replace(fitted.assets, anchors=anchors)
        )
