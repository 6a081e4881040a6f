"""CLIP's image and text towers, which OWL-ViT and SigLIP also use. They are never trained."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.attention import Attention, BlockSpec

ACTIVATIONS = {
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "gelu_pytorch_tanh": nn.gelu,
}
# The mean and the standard deviation by which pixels are normalised.
_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_SIGLIP_COLOURS = 0.5, 0.5


@dataclasses.dataclass(frozen=True)
class TowerSpec:
    block: BlockSpec
    layers: int
    positions: int
    epsilon: float

    def norm(self, dtype: jax.typing.DTypeLike, name: str) -> nn.LayerNorm:
        return nn.LayerNorm(epsilon=self.epsilon, dtype=dtype, name=name)


def feed_forward(spec: TowerSpec, x: jax.Array) -> jax.Array:
    """Applies a pre-norm residual MLP. Its parameters belong to the calling module."""
    block = spec.block
    hidden = block.dense(block.feedforward, "hidden")(spec.norm(block.dtype, "norm2")(x))
    return x + block.dense(block.width, "output")(block.activation(hidden))


class PreNormLayer(nn.Module):
    """A pre-norm transformer layer."""

    spec: TowerSpec

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        normed = self.spec.norm(self.spec.block.dtype, "norm1")(x)
        x += Attention(self.spec.block, name="attention")(normed, normed, normed, mask=mask)
        return feed_forward(self.spec, x)


class TextTower(nn.Module):
    spec: TowerSpec
    vocabulary: int
    causal: bool  # CLIP's tokens see only earlier ones, so its padding needs no mask.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps ids [B, L] to [B, L, D]."""
        block, length = self.spec.block, tokens.shape[1]
        x = nn.Embed(self.vocabulary, block.width, name="words")(tokens)
        x += nn.Embed(self.spec.positions, block.width, name="positions")(jnp.arange(length))
        mask = jnp.tri(length, dtype=bool) if self.causal else None
        for index in range(self.spec.layers):
            x = PreNormLayer(self.spec, name=f"layer_{index}")(x, mask)
        return self.spec.norm(block.dtype, "norm")(x)


class VisionTower(nn.Module):
    spec: TowerSpec
    patch: int
    class_token: bool  # True for CLIP. SigLIP has no class token and no first layer norm.

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Maps uint8 RGB [B, H, W, 3] to [B, tokens, D], any class token first."""
        block, patch, (batch, side, *_) = self.spec.block, self.patch, pixels.shape
        mean, deviation = jnp.array(_CLIP_COLOURS if self.class_token else _SIGLIP_COLOURS)
        x, cells = (pixels / 255 - mean) / deviation, side // patch
        x = x[:, : cells * patch, : cells * patch].reshape(batch, cells, patch, cells, patch, 3)
        embed = nn.DenseGeneral(
            block.width,
            (-3, -2, -1),
            use_bias=not self.class_token,
            dtype=block.dtype,
            name="patches",
        )
        x = embed(x.swapaxes(2, 3)).reshape(batch, -1, block.width)
        if self.class_token:
            first = self.param("class_embedding", nn.initializers.normal(0.02), (block.width,))
            x = jnp.concatenate([jnp.broadcast_to(first, (batch, 1, block.width)), x], axis=1)
        x += nn.Embed(self.spec.positions, block.width, name="positions")(jnp.arange(x.shape[1]))
        if self.class_token:
            x = self.spec.norm(jnp.float32, "first_norm")(x)
        for index in range(self.spec.layers):
            x = PreNormLayer(self.spec, name=f"layer_{index}")(x)
        return self.spec.norm(jnp.float32, "norm")(x)


class ClipImageEncoder(nn.Module):
    vision: VisionTower
    width: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Returns CLIP's embeddings of the images, [B, width]."""
        project = nn.Dense(self.width, use_bias=False, name="visual_projection")
        return project(self.vision(pixels)[:, 0])
