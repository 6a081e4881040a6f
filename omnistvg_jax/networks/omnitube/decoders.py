"""The spatial and temporal decoders with their heads (paper, section 4.2)."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks import positions
from omnistvg_jax.networks.attention import AttentionBlock, BlockSpec, FeedForwardBlock
from omnistvg_jax.networks.layers import layer_norm
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.networks.omnitube.config import OmniTubeNetworkConfig
from omnistvg_jax.networks.omnitube.encoder import Tokens
from omnistvg_jax.networks.repetition import traced_once


class DecoderLayer(nn.Module):
    """Applies self-attention within each frame and over time, then cross-attention by frame."""

    spec: BlockSpec
    spatial_block: bool
    temporal_block: bool

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        position: jax.Array | float,
        memory: Tokens,
        frame_mask: jax.Array,
        *,
        query_mask: jax.Array | None = None,
        train: bool,
    ) -> jax.Array:
        """Maps queries [B, T, Q, D] to the same shape. A mask [B, T, Q] says which are real."""
        if self.spatial_block:
            x = AttentionBlock(self.spec, name="spatial")(
                x, position, key_mask=query_mask, train=train
            )
        if self.temporal_block:
            x = AttentionBlock(self.spec, name="temporal")(
                x.swapaxes(1, 2),
                positions.time_code(x.shape[1], self.spec.width),
                key_mask=frame_mask[:, None] if query_mask is None else query_mask.swapaxes(1, 2),
                train=train,
            ).swapaxes(1, 2)
        x = AttentionBlock(self.spec, name="cross")(
            x,
            position,
            memory=memory.features,
            memory_position=memory.position,
            key_mask=memory.mask,
            train=train,
        )
        return FeedForwardBlock(self.spec, name="feedforward")(x, train=train)


class SpatialDecoder(nn.Module):
    """Refines each query's anchor box layer by layer, and may predict its class."""

    config: OmniTubeNetworkConfig
    spec: BlockSpec
    num_classes: int | None  # None leaves the classes to another head.

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        anchors_cxcywh: jax.Array,
        memory: Tokens,
        frame_mask: jax.Array,
        *,
        train: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Returns the queries [B, K, T, Q, D], boxes [..., 4] and class logits [..., C + 1]."""
        width, dtype = self.spec.width, self.spec.dtype
        norm = layer_norm(dtype, "norm")
        anchor_code = MLP(width, 2, dtype=dtype, name="anchor_code")
        box_head = MLP(4, 3, output_kernel_init=nn.initializers.zeros, dtype=dtype, name="box_head")
        blocks = self.config.spatial_attention, self.config.spatial_temporal_attention

        def refine(x: jax.Array, anchors: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = jax.scipy.special.logit(anchors.clip(1e-4, 1 - 1e-4))
            return (state := norm(x)), nn.sigmoid(logits + box_head(state))

        outputs: list[jax.Array] = []
        anchors = [anchors_cxcywh]
        layer_type = traced_once(self, DecoderLayer, has_dropout=train and self.spec.dropout > 0)
        for index in range(self.config.decoder_layers):
            if outputs:
                anchors.append(jax.lax.stop_gradient(refine(x, anchors[-1])[1]))
            position = anchor_code(positions.coordinate_code(anchors[-1], width // 2))
            layer = layer_type(self.spec, *blocks, name=f"layer_{index}")
            outputs.append(x := layer(x, position, memory, frame_mask, train=train))
        # The head runs again on all layers at once, so that its gradient is computed only once.
        stacked = refine(jnp.stack(outputs, 1), jnp.stack(anchors, 1))
        if self.num_classes is None:
            return *stacked, None
        # With this bias the classes' sigmoids start by summing to about one.
        prior = -math.log(self.num_classes)
        class_head = MLP(self.num_classes + 1, 3, output_bias=prior, dtype=dtype, name="class_head")
        return *stacked, class_head(stacked[0])


class TemporalDecoder(nn.Module):
    """Scores every frame as the start of the event, as its end, and as lying inside it."""

    config: OmniTubeNetworkConfig
    spec: BlockSpec

    @nn.compact
    def __call__(
        self, content: jax.Array, memory: Tokens, frame_mask: jax.Array, *, train: bool
    ) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        """Returns features [B, T, D], boundary logits [B, K, T, 2] and inside logits [B, K, T]."""
        batch, frames = frame_mask.shape
        x = jnp.broadcast_to(content[:, None, None], (batch, frames, 1, self.spec.width))
        position = positions.time_code(frames, self.spec.width)[:, None]
        config, states = self.config, []
        layer_type = traced_once(self, DecoderLayer, has_dropout=train and self.spec.dropout > 0)
        has_boundaries = config.temporal_decoder == "boundaries"
        layers = config.decoder_layers if has_boundaries else config.layers_before_regions
        for index in range(layers):
            layer = layer_type(self.spec, False, config.temporal_attention, name=f"layer_{index}")
            x = layer(x, position, memory, frame_mask, train=train)
            states.append(x[:, :, 0])
        stacked = layer_norm(self.spec.dtype, "norm")(jnp.stack(states, axis=1))

        def head(outputs: int, name: str) -> jax.Array:
            dropout = config.head_dropout if config.dropout else 0.0
            return MLP(outputs, 2, dropout, dtype=self.spec.dtype, name=name)(stacked, train=train)

        boundaries = head(2, "boundary_head") if has_boundaries else None
        return stacked[:, -1], boundaries, head(1, "inside_head")[..., 0]
