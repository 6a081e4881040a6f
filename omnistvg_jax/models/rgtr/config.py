"""RGTR's config and assets. docs/configuration.md explains the fields."""

from collections.abc import Sequence

from omnistvg_jax.core import recipe
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import Fraction, Record
from omnistvg_jax.networks.losses.moments import MomentLoss
from omnistvg_jax.networks.regions import Anchors
from omnistvg_jax.networks.rgtr.model import RgtrNetworkConfig


class MomentInferenceConfig(recipe.InferenceConfig):
    nms: Fraction
    round_to_clips: bool


class RgtrConfig(recipe.Recipe):
    data: recipe.FeatureDataConfig
    model: RgtrNetworkConfig
    loss: MomentLoss
    inference: MomentInferenceConfig


class FeatureProvenance(Record):
    """How features were made, as far as that is known."""

    extractor: str = ""
    clip_seconds: float = 0
    video_widths: Sequence[int] = ()
    sentence_encoder: str = ""

    def check_same(self, **given: object) -> None:
        for name, value in vars(self).items():
            if value and given.get(name) and given[name] != value:
                raise UserError(
                    f"The model was trained on features with {name} {value!r}, not "
                    f"{given[name]!r}. Make them in the same way, or train again."
                )


class RgtrAssets(Record):
    features: FeatureProvenance = FeatureProvenance()
    longest: int = 0  # Of the training videos, in clips.
    word_statistics: Sequence[Sequence[float]] = ()  # The mean and the deviation.
    anchors: Anchors = ()
