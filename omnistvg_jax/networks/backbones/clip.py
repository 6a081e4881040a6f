"""The two towers of CLIP, which OWL-ViT shares. They are used for inference only."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.attention import Attention, BlockSpec, layer_norm

ACTIVATIONS = {
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "gelu": lambda x: nn.gelu(x, approximate=False),
}


@dataclasses.dataclass(frozen=True)
class TowerSpec:
    block: BlockSpec
    layers: int
    positions: int


class Layer(nn.Module):
    """A transformer layer that normalises before each branch."""

    spec: BlockSpec

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        spec = self.spec
        normed = layer_norm(spec.dtype, "norm1")(x)
        x += Attention(spec, name="attention")(normed, normed, normed, mask=mask)
        hidden = spec.dense(spec.feedforward, "hidden")(layer_norm(spec.dtype, "norm2")(x))
        return x + spec.dense(spec.width, "output")(spec.activation(hidden))


class TextTower(nn.Module):
    spec: TowerSpec
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps ids [B, L] to [B, L, D]. Tokens see only earlier ones, so padding needs no mask."""
        block, length = self.spec.block, tokens.shape[1]
        x = nn.Embed(self.vocabulary, block.width, name="words")(tokens)
        x += nn.Embed(self.spec.positions, block.width, name="positions")(jnp.arange(length))
        for index in range(self.spec.layers):
            x = Layer(block, name=f"layer_{index}")(x, jnp.tri(length, dtype=bool))
        return layer_norm(block.dtype, "norm")(x)


class VisionTower(nn.Module):
    spec: TowerSpec
    patch: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Maps uint8 RGB [B, H, W, 3] to [B, 1 + patches, D], the class token first."""
        block, patch, (batch, side, *_) = self.spec.block, self.patch, pixels.shape
        mean = jnp.array([0.48145466, 0.4578275, 0.40821073])
        x = (pixels / 255 - mean) / jnp.array([0.26862954, 0.26130258, 0.27577711])
        cells = side // patch
        x = x[:, : cells * patch, : cells * patch].reshape(batch, cells, patch, cells, patch, 3)
        embed = nn.DenseGeneral(
            block.width, (-3, -2, -1), use_bias=False, dtype=block.dtype, name="patches"
        )
        x = embed(x.swapaxes(2, 3)).reshape(batch, -1, block.width)
        first = self.param("class_embedding", nn.initializers.normal(0.02), (block.width,))
        x = jnp.concatenate([jnp.broadcast_to(first, (batch, 1, block.width)), x], axis=1)
        x += nn.Embed(self.spec.positions, block.width, name="positions")(jnp.arange(x.shape[1]))
        x = layer_norm(jnp.float32, "first_norm")(x)
        for index in range(self.spec.layers):
            x = Layer(block, name=f"layer_{index}")(x)
        return layer_norm(jnp.float32, "norm")(x)


class ImageEncoder(nn.Module):
    vision: VisionTower
    width: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Returns CLIP's embeddings of the images, [B, width]."""
        project = nn.Dense(self.width, use_bias=False, name="visual_projection")
        return project(self.vision(pixels)[:, 0])
