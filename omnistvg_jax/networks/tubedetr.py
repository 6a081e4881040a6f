"""TubeDETR's network and loss (Yang et al., CVPR 2022), adapted to several objects."""

import functools
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from omnistvg_jax.core.arrays import Batch, Gather
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import Count
from omnistvg_jax.networks.attention import (
    AttentionBlock,
    BlockSpec,
    EncoderLayer,
    FeedForwardBlock,
)
from omnistvg_jax.networks.backbones.resnet import ResNet
from omnistvg_jax.networks.backbones.roberta import Roberta
from omnistvg_jax.networks.losses.spans import inside_span
from omnistvg_jax.networks.losses.tubes import TubeLoss
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.networks.omnitube import queries
from omnistvg_jax.networks.omnitube.config import TubeSizes
from omnistvg_jax.networks.omnitube.encoder import Tokens, pixels
from omnistvg_jax.networks.omnitube.words import WordHead
from omnistvg_jax.networks.positions import coordinate_code, grid_code, time_code
from omnistvg_jax.networks.structs import TubeInputs, TubeOutputs
from omnistvg_jax.ops.matching import Matcher, match_on_device


class TubeDetrNetworkConfig(TubeSizes):
    stride: Count  # The slow branch takes every `stride`-th frame.
    fast: bool
    # Above 0, the shorter side of the frames, which then keep their aspect ratio.
    resolution: Annotated[int, Field(ge=0, le=2048)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes != "position":
            raise UserError("TubeDETR's word head needs model.classes=position.")


class TubeDetrOutputs(TubeOutputs):
    attention: Any = None  # [B, K, T, Q, T x Q] the weights of the decoder's self-attention.


class TubeDetrLoss(TubeLoss):
    attention_weight: float

    def __call__(
        self, outputs: Any, batch: Batch, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        """Adds guided attention as the authors' code has it: on the queries outside the span."""
        frame_mask = batch.inputs.frame_mask
        outside = frame_mask & ~inside_span(batch.targets.span, frame_mask)
        by_frame = -jnp.log((1 - outputs.attention).clip(0) + 1e-6).sum((1, 4)).mean(-1)
        guided = by_frame.sum(1, where=outside) / jnp.maximum(outside.sum(1), 1)
        terms = super().__call__(outputs, batch, matcher, gather)
        return terms | {"attention": self.attention_weight * guided}


class SlowFastEncoder(nn.Module):
    """Fuses each slow frame with the text, repeats it over its clip, and adds the fast branch."""

    config: TubeDetrNetworkConfig
    spec: BlockSpec

    @nn.compact
    def __call__(
        self, slow: jax.Array, fast: jax.Array, text: jax.Array, token_mask: jax.Array, train: bool
    ) -> Tokens:
        """Takes maps [B, clips, h, w, D], cells [B, T, h x w, D] and tokens [B, L, D]."""
        (_, clips, rows, columns, width), cells = slow.shape, fast.shape[2]
        x = jnp.concatenate([jax.lax.collapse(slow, 2, 4), text[:, None].repeat(clips, 1)], 2)
        position = jnp.pad(grid_code(rows, columns, width), ((0, text.shape[1]), (0, 0)))
        mask = jnp.pad(token_mask, ((0, 0), (cells, 0)), constant_values=True)[:, None]
        for index in range(self.config.encoder_layers):
            x = EncoderLayer(self.spec, name=f"layer_{index}")(x, position, mask, train=train)
        x = x.repeat(self.config.stride, 1)[:, : fast.shape[1]]
        if self.config.fast:
            dense = functools.partial(nn.Dense, width, dtype=self.spec.dtype)
            both = x[:, :, :cells] + dense(name="fast_encoder")(fast)
            change = dense(kernel_init=nn.initializers.zeros, name="fast_residual")(both)
            x = x.at[:, :, :cells].add(change)
        return Tokens(x, position, mask)


class SpaceTimeDecoderLayer(nn.Module):
    """Queries attend to those of all frames, and then each to its own frame."""

    spec: BlockSpec

    @nn.compact
    def __call__(
        self, x: jax.Array, position: jax.Array, memory: Tokens, key_mask: jax.Array, train: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Maps [B, T, Q, D] to the same, and to the self-attention's weights."""
        flat, flat_position = (jax.lax.collapse(array, 1, 3) for array in (x, position))
        key_mask, block = key_mask.repeat(x.shape[2], 1), AttentionBlock(self.spec, name="self")
        x = block(flat, flat_position, key_mask=key_mask, train=train).reshape(x.shape)
        weights = block.weights(flat, flat_position, key_mask).reshape(*x.shape[:3], -1)
        x = AttentionBlock(self.spec, name="cross")(
            x,
            position,
            memory=memory.features,
            memory_position=memory.position,
            key_mask=memory.mask,
            train=train,
        )
        return FeedForwardBlock(self.spec, name="feedforward")(x, train=train), weights


class TubeDetr(nn.Module):
    config: TubeDetrNetworkConfig
    spec: BlockSpec
    num_classes: int
    matcher: Matcher = match_on_device

    @nn.compact
    def __call__(self, inputs: TubeInputs, *, train: bool = False) -> TubeDetrOutputs:
        config, spec = self.config, self.spec.for_few_tokens()
        (slow, fast), text = self._encode_frames(inputs), self._encode_text(inputs, train)
        batch, frames, rows, columns, width = fast.shape
        cells, several = jax.lax.collapse(fast, 2, 4), config.num_queries > 1
        encoder = SlowFastEncoder(config, self.spec, name="encoder")
        memory = encoder(slow, cells, text, inputs.token_mask, train)

        shape = batch, frames, config.num_queries, width
        learned = nn.Embed(config.num_queries, width, name="queries").embedding
        position = jnp.broadcast_to(learned + time_code(frames, width)[:, None], shape)
        x, offset, proposals = jnp.zeros(shape), jnp.zeros(4), None
        if several:
            visual, words = (
                Tokens(
                    memory.features[:, :, part].astype(x.dtype),
                    memory.position[part],
                    memory.mask[..., part],
                )
                for part in (slice(rows * columns), slice(rows * columns, None))
            )
            anchors, content, proposals = queries.anchors(
                config, visual, words, (rows, columns), self.matcher
            )
            anchors = jnp.broadcast_to(anchors, (*shape[:3], 4))
            x, offset = x + content, jax.scipy.special.logit(anchors.clip(1e-4, 1 - 1e-4))[:, None]
            position += MLP(width, 2, name="anchor_code")(coordinate_code(anchors, width // 2))
        layers = []
        for index in range(config.decoder_layers):
            layer = SpaceTimeDecoderLayer(spec, name=f"decoder_{index}")
            x, weights = layer(x, position, memory, inputs.frame_mask, train)
            layers.append((x, weights))
        states, attention = (jnp.stack(array, 1) for array in zip(*layers, strict=True))
        states = nn.LayerNorm(1e-5, name="norm")(states)

        start = nn.initializers.zeros if several else nn.initializers.lecun_normal()
        box_head = MLP(4, 3, output_kernel_init=start, name="box_head")
        boxes = nn.sigmoid(offset + box_head(states))
        # The one query of the authors' model is always the sentence's object.
        class_logits = jnp.full((*boxes.shape[:-1], self.num_classes + 1), -30.0).at[..., 0].set(0)
        if several:
            token_words = jnp.where(inputs.token_mask, inputs.token_words, -1)
            word_head = WordHead(self.num_classes, (rows, columns), x.dtype, name="word_head")
            class_logits = word_head(states, boxes, cells, text, token_words)
        dropout, frame_states = config.head_dropout if config.dropout else 0.0, states.mean(3)
        boundaries = MLP(2, 2, dropout, name="boundary_head")(frame_states, train=train)
        boundaries = nn.Dropout(dropout, deterministic=not train)(
            boundaries
        )  # The authors drop these too.
        inside = jnp.zeros(boundaries.shape[:-1])
        if several:
            inside = MLP(1, 2, dropout, name="inside_head")(frame_states, train=train)[..., 0]
        return TubeDetrOutputs(
            boxes, class_logits, boundaries, inside, proposals, attention=attention
        )

    @nn.nowrap
    def _encode_frames(self, inputs: TubeInputs) -> tuple[jax.Array, jax.Array]:
        """Returns maps [B, T, h, w, D] of the slow frames, and of all frames with no gradient."""
        config, dtype, video = self.config, self.spec.dtype, pixels(inputs, self.spec.dtype)
        resnet = ResNet(
            **vars(config.appearance), dtype=dtype, remat=config.remat, name="appearance"
        )

        def run(frames: jax.Array) -> jax.Array:
            maps = resnet(jax.lax.collapse(frames, 0, 2))
            return maps.reshape(*frames.shape[:2], *maps.shape[1:])

        order, slow = np.arange(video.shape[1]), run(video[:, :: config.stride])
        fast = slow[:, order // config.stride]
        if config.fast and len(between := order[order % config.stride > 0]):
            fast = fast.at[:, between].set(run(video[:, between]))
        project = nn.Dense(config.width, dtype=dtype, name="appearance_projection")
        return project(slow), project(jax.lax.stop_gradient(fast))

    @nn.nowrap
    def _encode_text(self, inputs: TubeInputs, train: bool) -> jax.Array:
        config, dtype = self.config, self.spec.dtype
        roberta = Roberta(**vars(config.text), dropout=config.dropout, name="text")
        text = roberta(inputs.tokens, inputs.token_mask, train=train)
        text = nn.Dense(config.width, dtype=dtype, name="text_projection")(text)
        text = nn.LayerNorm(1e-12, dtype=dtype, name="text_norm")(text)
        return nn.Dropout(config.dropout, deterministic=not train)(text)
