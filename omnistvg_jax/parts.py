"""What a model of your own is made from. All of it is public; docs/extending.md describes it."""

from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.core.typed import Record
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.formats.weight_files import locate as locate_weights
from omnistvg_jax.formats.weight_files import read as read_weights
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.omnitube.config import TubeConfig
from omnistvg_jax.models.omnitube.tubes import TubeModel
from omnistvg_jax.models.preprocessing import Preprocessor
from omnistvg_jax.networks.attention import (
    AttentionBlock,
    BlockSpec,
    EncoderLayer,
    FeedForwardBlock,
)
from omnistvg_jax.networks.backbones.resnet import ResNet
from omnistvg_jax.networks.backbones.roberta import Roberta
from omnistvg_jax.networks.backbones.video_swin import VideoSwin
from omnistvg_jax.networks.losses.moments import MomentLoss
from omnistvg_jax.networks.losses.spans import inside_span
from omnistvg_jax.networks.losses.tubes import TubeLoss
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.networks.omnitube.config import TubeSizes
from omnistvg_jax.networks.omnitube.encoder import Tokens, pixels
from omnistvg_jax.networks.omnitube.queries import anchors
from omnistvg_jax.networks.omnitube.words import WordHead
from omnistvg_jax.networks.positions import coordinate_code, grid_code, time_code
from omnistvg_jax.networks.precision import block_spec
from omnistvg_jax.networks.structs import (
    MomentInputs,
    MomentOutputs,
    MomentTargets,
    SpanOutputs,
    TubeInputs,
    TubeOutputs,
    TubeTargets,
)
from omnistvg_jax.ops.matching import Matcher, match_on_device
from omnistvg_jax.pipelines.records import MomentLabels, MomentSample, TubeLabels, TubeSample
from omnistvg_jax.pretrained.convert import convert as convert_weights
from omnistvg_jax.pretrained.layouts import MDETR, RESNET, ROBERTA, VIDEO_SWIN, Layout

__all__ = [
    "MDETR",
    "MLP",
    "RESNET",
    "ROBERTA",
    "VIDEO_SWIN",
    "AttentionBlock",
    "Batch",
    "BlockSpec",
    "DecodeOptions",
    "EncoderLayer",
    "FeedForwardBlock",
    "Gather",
    "Grounding",
    "Layout",
    "Matcher",
    "Model",
    "MomentInputs",
    "MomentLabels",
    "MomentLoss",
    "MomentOutputs",
    "MomentSample",
    "MomentTargets",
    "Params",
    "Preprocessor",
    "Recipe",
    "Record",
    "ResNet",
    "Roberta",
    "SpanOutputs",
    "Tokens",
    "Tube",
    "TubeConfig",
    "TubeInputs",
    "TubeLabels",
    "TubeLoss",
    "TubeModel",
    "TubeOutputs",
    "TubeSample",
    "TubeSizes",
    "TubeTargets",
    "VideoSwin",
    "WordHead",
    "anchors",
    "block_spec",
    "convert_weights",
    "coordinate_code",
    "grid_code",
    "inside_span",
    "locate_weights",
    "match_on_device",
    "pixels",
    "read_weights",
    "time_code",
]
