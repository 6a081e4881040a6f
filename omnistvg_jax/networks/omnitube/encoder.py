"""The multimodal encoder (paper, section 4.1)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from omnistvg_jax.networks import positions
from omnistvg_jax.networks.attention import BlockSpec, EncoderLayer
from omnistvg_jax.networks.repetition import traced_once
from omnistvg_jax.networks.structs import TubeInputs
from omnistvg_jax.ops import augment

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def pixels(inputs: TubeInputs, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Returns the frames [B, T, H, W, 3] cropped, flipped and normalised for the backbones."""
    frames = inputs.frames
    if inputs.view is not None:
        frames = jax.vmap(augment.frames_in_view)(frames, inputs.view)
    return ((frames / 255 - _IMAGENET_MEAN) / _IMAGENET_STD).astype(dtype)


class Tokens(struct.PyTreeNode):
    """S tokens for each frame, with their position embeddings and their mask."""

    features: jax.Array  # [B, T, S, D]
    position: jax.Array  # [S, D]
    mask: jax.Array  # [B, 1, S] or [B, T, S]; tokens that are joined must agree
    # The rows and the columns of the feature map, if the tokens are its cells.
    grid: tuple[int, int] | None = struct.field(pytree_node=False, default=None)


def map_tokens(feature_map: jax.Array) -> Tokens:
    """Flattens feature maps [B, T, h, w, D] into one token for each cell."""
    batch, frames, rows, columns, width = feature_map.shape
    return Tokens(
        feature_map.reshape(batch, frames, -1, width),
        positions.grid_code(rows, columns, width),
        jnp.ones((batch, 1, rows * columns), bool),
        (rows, columns),
    )


def text_tokens(text: jax.Array, mask: jax.Array, frames: int) -> Tokens:
    """Repeats [B, L, D] for each frame. RoBERTa has already embedded the positions."""
    return Tokens(
        jnp.repeat(text[:, None], frames, axis=1), jnp.zeros(text.shape[1:]), mask[:, None]
    )


def join(*parts: Tokens) -> Tokens:
    return Tokens(
        jnp.concatenate([part.features for part in parts], axis=2),
        jnp.concatenate([part.position for part in parts], axis=0),
        jnp.concatenate([part.mask for part in parts], axis=2),
    )


def _padded(tokens: Tokens, count: int) -> Tokens:
    return Tokens(
        jnp.pad(tokens.features, ((0, 0), (0, 0), (0, count), (0, 0))),
        jnp.pad(tokens.position, ((0, count), (0, 0))),
        jnp.pad(tokens.mask, ((0, 0), (0, 0), (0, count))),
    )


class MultimodalEncoder(nn.Module):
    """Self-attention within each frame, over the tokens of all its modalities."""

    spec: BlockSpec
    layers: int
    remat: bool

    @nn.compact
    def __call__(self, modalities: dict[str, Tokens], *, train: bool) -> dict[str, Tokens]:
        typed = []
        for name, part in modalities.items():
            kind = self.param(f"{name}_type", nn.initializers.normal(0.02), (self.spec.width,))
            typed.append(part.replace(features=part.features + kind.astype(self.spec.dtype)))
        tokens = join(*typed)
        if self.spec.dtype != jnp.float32:  # Tensor cores need multiples of 8.
            tokens = _padded(tokens, -len(tokens.position) % 8)

        def encode(layer: EncoderLayer, x: jax.Array) -> jax.Array:
            return layer(x, tokens.position, tokens.mask, train=train)

        x, apply = tokens.features, nn.remat(encode) if self.remat else encode
        layer_type = traced_once(self, EncoderLayer, has_dropout=train and self.spec.dropout > 0)
        for index in range(self.layers):
            x = apply(layer_type(self.spec, name=f"layer_{index}"), x)
        ends = np.cumsum([len(part.position) for part in typed])
        pieces = jnp.split(x, ends, axis=2)[:-1]
        return {
            name: part.replace(features=piece)
            for (name, part), piece in zip(modalities.items(), pieces, strict=True)
        }
