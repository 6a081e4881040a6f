"""OmniTube's forward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import FrozenDict

from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.backbones.resnet import ResNet
from omnistvg_jax.networks.backbones.roberta import Roberta
from omnistvg_jax.networks.backbones.video_swin import VideoSwin
from omnistvg_jax.networks.layers import dense
from omnistvg_jax.networks.omnitube import decoders, encoder, queries
from omnistvg_jax.networks.omnitube.config import OmniTubeNetworkConfig
from omnistvg_jax.networks.omnitube.encoder import Tokens
from omnistvg_jax.networks.omnitube.words import WordHead
from omnistvg_jax.networks.regions import RegionDecoder
from omnistvg_jax.networks.structs import TubeInputs, TubeOutputs
from omnistvg_jax.ops.matching import Matcher, match_on_device

REPLACEABLE_PARTS = "appearance", "motion", "text", "spatial_decoder", "temporal_decoder"


class OmniTube(nn.Module):
    """Predicts boxes, their classes and the event's span."""

    config: OmniTubeNetworkConfig
    spec: BlockSpec
    num_classes: int
    matcher: Matcher = match_on_device
    # A user's modules by name, which replace those in `REPLACEABLE_PARTS`.
    replaced: Mapping[str, Callable[..., nn.Module]] = FrozenDict()

    @nn.compact
    def __call__(self, inputs: TubeInputs, *, train: bool = False) -> TubeOutputs:
        config, frame_mask = self.config, inputs.frame_mask
        chex.assert_shape(inputs.frames, (*frame_mask.shape, None, None, 3))
        chex.assert_equal_shape([inputs.tokens, inputs.token_mask, inputs.token_words])

        modalities, grid = self._run_backbones(inputs, train)
        sizes = self.spec, config.encoder_layers, config.remat
        fused = encoder.MultimodalEncoder(*sizes, name="encoder")(modalities, train=train)
        spec = self.spec.for_few_tokens()
        visual = fused["appearance"], fused.get("motion", fused["appearance"])
        spatial_memory, temporal_memory = (encoder.join(part, fused["text"]) for part in visual)
        appearance, motion, text = (
            part.replace(features=part.features.astype(spec.dtype))
            for part in (*visual, fused["text"])
        )

        def content(generate: bool, visual: Tokens, name: str) -> jax.Array:
            if generate:
                return queries.pool_by_text(visual, text, frame_mask, config.top_m)
            return self.param(name, nn.initializers.normal(1.0), (1, spec.width))

        shape = (*frame_mask.shape, config.num_queries)
        x = content(config.spatial_query_generation, appearance, "spatial_query")
        x = jnp.broadcast_to(x[:, None, None], (*shape, self.spec.width))
        anchors, cell_features, proposals = queries.anchors(
            config, appearance, text, grid, self.matcher
        )
        use_word_head = config.word_head == "match" and config.classes == "position"
        classes = None if use_word_head else self.num_classes
        anchors = jnp.broadcast_to(anchors, (*shape, 4))
        spatial = self._part("spatial_decoder", decoders.SpatialDecoder, config, spec, classes)
        states, boxes, class_logits = spatial(
            x + cell_features, anchors, spatial_memory, frame_mask, train=train
        )
        if class_logits is None:
            class_logits = WordHead(self.num_classes, grid, spec.dtype, name="word_head")(
                states,
                boxes,
                modalities["appearance"].features,
                modalities["text"].features[:, 0],
                jnp.where(inputs.token_mask, inputs.token_words, -1),
            )
        temporal = self._part("temporal_decoder", decoders.TemporalDecoder, config, spec)
        x = content(config.temporal_query_generation, motion, "temporal_query")
        features, boundary_logits, inside_logits = temporal(
            x, temporal_memory, frame_mask, train=train
        )
        regions = None
        if config.temporal_decoder == "regions":
            decode = RegionDecoder(spec, config.regions, name="regions")
            regions = decode(features, frame_mask, train=train)
        return TubeOutputs(boxes, class_logits, boundary_logits, inside_logits, proposals, regions)

    @nn.nowrap
    def _part(self, name: str, default: type[nn.Module], *sizes: Any, **options: Any) -> nn.Module:
        if name not in self.replaced:
            return default(*sizes, **options, name=name)
        spec = self.spec if name in ("appearance", "motion") else self.spec.for_few_tokens()
        return self.replaced[name](spec, name=name)

    @nn.nowrap
    def _run_backbones(
        self, inputs: TubeInputs, train: bool
    ) -> tuple[dict[str, Tokens], tuple[int, int]]:
        """Returns each modality's tokens at the model's width, and the appearance map's size."""
        config, dtype, (batch, frames) = self.config, self.spec.dtype, inputs.frame_mask.shape
        sizes: dict[str, Any] = {"dtype": dtype, "remat": config.remat}
        resnet = self._part("appearance", ResNet, **vars(config.appearance), **sizes)
        roberta = self._part("text", Roberta, **vars(config.text), dropout=config.dropout)

        def project(x: jax.Array, name: str) -> jax.Array:
            return dense(self.spec.width, dtype=dtype, name=f"{name}_projection")(x)

        pixels = encoder.pixels(inputs, dtype)
        maps = project(resnet(pixels.reshape(-1, *pixels.shape[2:])), "appearance")
        tokens = {"appearance": encoder.map_tokens(maps.reshape(batch, frames, *maps.shape[1:]))}
        if config.use_motion:
            swin = self._part(
                "motion", VideoSwin, **vars(config.motion), **sizes, fused=self.spec.fused
            )
            motion = project(swin(pixels, inputs.frame_mask), "motion")
            tokens["motion"] = encoder.map_tokens(motion)
        text = project(roberta(inputs.tokens, inputs.token_mask, train=train), "text")
        text = nn.LayerNorm(epsilon=1e-12, dtype=dtype, name="text_norm")(text)  # MDETR's epsilon.
        text = nn.Dropout(self.spec.dropout, deterministic=not train)(text)
        tokens["text"] = encoder.text_tokens(text, inputs.token_mask, frames)
        return tokens, (maps.shape[1], maps.shape[2])
