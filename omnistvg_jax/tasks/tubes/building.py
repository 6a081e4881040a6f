"""From a config to the OmniTube module and its pretrained weights."""

import logging
import pathlib

import jax.numpy as jnp
from ml_collections import ConfigDict

from omnistvg_jax.backbones.resnet import ResNet
from omnistvg_jax.backbones.roberta import Roberta
from omnistvg_jax.backbones.video_swin import VideoSwin
from omnistvg_jax.errors import UserError
from omnistvg_jax.layers import precision
from omnistvg_jax.layers.attention import BlockSpec
from omnistvg_jax.models.omnitube.model import OmniTube
from omnistvg_jax.models.regions import RegionDecoder
from omnistvg_jax.structs import Params
from omnistvg_jax.weights import convert, files, layouts

_log = logging.getLogger(__name__)
_WHERE = {
    "mdetr": "https://zenodo.org/record/4721981/files/pretrained_resnet101_checkpoint.pth",
    "motion": "https://github.com/SwinTransformer/storage/releases/download/v1.0.4/"
    "swin_tiny_patch244_window877_kinetics400_1k.pth",
    "appearance": "https://huggingface.co/facebook/detr-resnet-50",
    "text": "https://huggingface.co/FacebookAI/roberta-base",
}


def build_model(model: ConfigDict, num_classes: int) -> OmniTube:
    dtype, remat = precision.choose(model.dtype), model.remat
    fused = model.fused_attention and dtype == jnp.bfloat16 and precision.is_recent_nvidia()
    motion = VideoSwin(**model.motion, dtype=dtype, fused=fused, remat=remat)
    spec = BlockSpec(
        model.width, model.heads, model.feedforward, model.dropout, dtype=dtype, fused=fused
    )
    by_regions = model.temporal_decoder == "regions"
    return OmniTube(
        appearance=ResNet(**model.appearance, dtype=dtype, remat=remat),
        motion=motion if model.use_motion else None,
        text=Roberta(**model.text, dropout=model.dropout, dtype=dtype),
        spec=spec,
        regions=RegionDecoder(spec, **model.regions) if by_regions else None,
        head_dropout=model.head_dropout if model.dropout else 0.0,
        encoder_layers=model.encoder_layers,
        decoder_layers=model.decoder_layers,
        num_queries=model.num_queries,
        num_classes=num_classes,
        top_m=model.top_m,
        anchors=model.anchors,
        pointing=model.pointing,
        match_words=model.word_head == "match" and model.classes == "position",
        spatial_query_generation=model.spatial_query_generation,
        spatial_attention=model.spatial_attention,
        spatial_temporal_attention=model.spatial_temporal_attention,
        temporal_query_generation=model.temporal_query_generation,
        temporal_attention=model.temporal_attention,
        remat=remat,
    )


def locate_weights(config: ConfigDict) -> dict[str, pathlib.Path]:
    """Returns the files in the order of loading: a backbone's own file replaces MDETR's part."""
    found, faults = {}, []
    for part, address in _WHERE.items():
        source = config.weights[part]
        if config.weights.pretrained and source and (part != "motion" or config.model.use_motion):
            try:
                found[part] = files.locate(source)
            except UserError as error:
                faults.append(
                    f"{error} Get it from {address} and pass --config.weights.{part}=PATH."
                )
    if faults:
        advice = "To start from random weights instead, pass --config.weights.pretrained=false."
        raise UserError("\n".join([*faults, advice]))
    return found


def load_weights(config: ConfigDict, expected: Params) -> Params:
    layout = {
        "mdetr": layouts.MDETR_WITH_DECODER if config.weights.mdetr_decoder else layouts.MDETR,
        "motion": layouts.VIDEO_SWIN,
        "appearance": layouts.RESNET,
        "text": layouts.ROBERTA,
    }
    params: Params = {}
    for part, path in locate_weights(config).items():
        source = config.weights[part]
        converted = convert.convert(files.read(path), layout[part], expected, source)
        _log.info("%s: %s", source, converted)
        params |= converted.params
    return params
