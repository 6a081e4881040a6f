"""OmniTube's forward pass."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.backbones.resnet import ResNet
from omnistvg_jax.backbones.roberta import Roberta
from omnistvg_jax.backbones.video_swin import VideoSwin
from omnistvg_jax.layers.attention import BlockSpec
from omnistvg_jax.models.omnitube import decoders, encoder, queries
from omnistvg_jax.models.omnitube.encoder import Tokens
from omnistvg_jax.models.omnitube.words import WordHead
from omnistvg_jax.models.regions import RegionDecoder
from omnistvg_jax.preprocessing import augment
from omnistvg_jax.structs import Proposals, TubeInputs, TubeOutputs

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class OmniTube(nn.Module):
    """Predicts boxes, their classes and the event's span. docs/configuration.md has the fields."""

    appearance: ResNet
    motion: VideoSwin | None
    text: Roberta
    spec: BlockSpec
    head_dropout: float
    encoder_layers: int
    decoder_layers: int
    num_queries: int
    num_classes: int
    top_m: int
    anchors: str
    pointing: bool
    match_words: bool
    spatial_query_generation: bool
    spatial_attention: bool
    spatial_temporal_attention: bool
    temporal_query_generation: bool
    temporal_attention: bool
    remat: bool
    regions: RegionDecoder | None = None  # Replaces the temporal decoder.

    @nn.compact
    def __call__(self, inputs: TubeInputs, *, train: bool = False) -> TubeOutputs:
        frame_mask = inputs.frame_mask
        chex.assert_shape(inputs.frames, (*frame_mask.shape, None, None, 3))
        chex.assert_equal_shape([inputs.tokens, inputs.token_mask, inputs.token_words])

        modalities, grid = self._extract(inputs, train)
        fuse = encoder.MultimodalEncoder(self.spec, self.encoder_layers, self.remat, name="encoder")
        fused = fuse(modalities, train=train)
        appearance, text = fused["appearance"], fused["text"]
        motion = fused.get("motion", appearance)

        def content(generate: bool, visual: Tokens, name: str) -> jax.Array:
            if generate:
                return queries.pool_by_text(visual, text, frame_mask, self.top_m)
            learned = self.param(name, nn.initializers.normal(1.0), (1, self.spec.width))
            return learned.astype(self.spec.dtype)

        shape = (*frame_mask.shape, self.num_queries)
        x = content(self.spatial_query_generation, appearance, "spatial_query")
        x = jnp.broadcast_to(x[:, None, None], (*shape, self.spec.width))
        anchors, looks, proposals = self._anchors(appearance, text, grid)
        states, boxes, class_logits = decoders.SpatialDecoder(
            self.spec,
            self.decoder_layers,
            None if self.match_words else self.num_classes,
            self.spatial_attention,
            self.spatial_temporal_attention,
            name="spatial_decoder",
        )(
            x + looks,
            jnp.broadcast_to(anchors, (*shape, 4)),
            encoder.join(appearance, text),
            frame_mask,
            train=train,
        )
        if class_logits is None:
            class_logits = WordHead(self.num_classes, grid, self.spec.dtype, name="word_head")(
                states,
                boxes,
                modalities["appearance"].features,
                modalities["text"].features[:, 0],
                jnp.where(inputs.token_mask, inputs.token_words, -1),
            )
        features, boundary_logits, inside_logits = decoders.TemporalDecoder(
            self.spec,
            self.decoder_layers if self.regions is None else 1,
            self.temporal_attention,
            self.head_dropout,
            self.regions is None,
            name="temporal_decoder",
        )(
            content(self.temporal_query_generation, motion, "temporal_query"),
            encoder.join(motion, text),
            frame_mask,
            train=train,
        )
        regions = None if self.regions is None else self.regions(features, frame_mask, train=train)
        return TubeOutputs(boxes, class_logits, boundary_logits, inside_logits, proposals, regions)

    @nn.nowrap
    def _anchors(
        self, appearance: Tokens, text: Tokens, grid: tuple[int, int]
    ) -> tuple[jax.Array, jax.Array | float, Proposals | None]:
        """Returns the queries' first boxes, what they see there, and the cells' proposals."""
        learned = queries.LearnedAnchors(self.num_queries, name="anchor_boxes")
        if self.anchors == "learned" and not self.pointing:
            return learned(), 0.0, None
        proposals = queries.CellProposals(grid, name="anchor_cells")(appearance, text)
        if self.anchors == "learned":
            return *queries.point(learned(), proposals, appearance.features), proposals
        return *queries.best_cells(self.num_queries, proposals, appearance.features), proposals

    @nn.nowrap
    def _extract(
        self, inputs: TubeInputs, train: bool
    ) -> tuple[dict[str, Tokens], tuple[int, int]]:
        """Runs the backbones. Returns their tokens at one width, and the appearance map's size."""
        dtype = self.spec.dtype
        batch, frames = inputs.frame_mask.shape

        def project(x: jax.Array, name: str) -> jax.Array:
            return nn.Dense(self.spec.width, dtype=dtype, name=f"{name}_projection")(x)

        pixels = inputs.frames
        if inputs.view is not None:
            pixels = jax.vmap(augment.frames_in_view)(pixels, inputs.view)
        pixels = (pixels / 255 - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_DEVIATION)
        pixels = pixels.astype(dtype)
        maps = project(self.appearance(pixels.reshape(-1, *pixels.shape[2:])), "appearance")
        tokens = {"appearance": encoder.map_tokens(maps.reshape(batch, frames, *maps.shape[1:]))}
        if self.motion is not None:
            motion = project(self.motion(pixels, inputs.frame_mask), "motion")
            tokens["motion"] = encoder.map_tokens(motion)
        text = project(self.text(inputs.tokens, inputs.token_mask, train=train), "text")
        text = nn.LayerNorm(epsilon=1e-12, dtype=dtype, name="text_norm")(text)  # MDETR's epsilon.
        text = nn.Dropout(self.spec.dropout, deterministic=not train)(text)
        tokens["text"] = encoder.text_tokens(text, inputs.token_mask, frames)
        return tokens, (maps.shape[1], maps.shape[2])
