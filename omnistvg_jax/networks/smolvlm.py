"""SmolVLM2 (Marafioti et al. 2025): a SigLIP image tower whose tokens a Llama decoder reads."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks import attention_kernels
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.backbones.clip import VisionTower


@dataclasses.dataclass(frozen=True)
class LlamaSpec:
    block: BlockSpec
    key_heads: int  # Each is shared by a group of query heads.
    layers: int
    vocabulary: int
    epsilon: float
    rope_theta: float

    def dense(self, features: int, name: str) -> nn.Dense:
        return self.block.dense(features, name, use_bias=False)

    def norm(self, name: str) -> nn.RMSNorm:
        return nn.RMSNorm(epsilon=self.epsilon, name=name)


class Prompts(NamedTuple):
    """Several prompts in one sequence, which holds their common start, with the images, once."""

    images: jax.Array  # [B, N, D] the embeddings that replace the image tokens, in order
    tokens: jax.Array  # [B, L]
    segments: jax.Array  # [B, L] 0 in the common start, and n in the rest of the nth prompt
    positions: jax.Array  # [B, L] each token's position in its own prompt
    answers: jax.Array  # [B, K] the tokens whose logits are wanted


class ImageEncoder(nn.Module):
    vision: VisionTower
    shuffle: int  # The side of the squares of patches that each become one token.
    width: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Maps uint8 RGB [B, H, W, 3] to the decoder's input embeddings [B, tokens, width]."""
        x, side = self.vision(pixels), pixels.shape[1] // self.vision.patch // self.shuffle
        x = x.reshape(len(x), side, self.shuffle, side, -1).swapaxes(2, 3)
        project = self.vision.spec.block.dense(self.width, "connector", use_bias=False)
        return project(x.reshape(len(x), side * side, -1))


class LlamaLayer(nn.Module):
    spec: LlamaSpec

    @nn.compact
    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mask: jax.Array) -> jax.Array:
        spec, block = self.spec, self.spec.block
        depth, normed = block.width // block.heads, spec.norm("norm1")(x)

        def heads(name: str, count: int, *, rotate: bool) -> jax.Array:
            y = spec.dense(count * depth, name)(normed).reshape(*x.shape[:2], count, depth)
            if rotate:
                first, second = jnp.split(y, 2, -1)
                y = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
            return y.repeat(block.heads // count, -2).astype(block.dtype)

        query = heads("query", block.heads, rotate=True) * depth**-0.5
        key = heads("key", spec.key_heads, rotate=True)
        value = heads("value", spec.key_heads, rotate=False)
        attended, _ = attention_kernels.explicit(query, key, value, mask, None)
        x += spec.dense(block.width, "attention_output")(attended.reshape(x.shape))
        normed = spec.norm("norm2")(x)
        gate, up = (spec.dense(block.feedforward, name)(normed) for name in ("gate", "up"))
        return x + spec.dense(block.width, "down")(nn.silu(gate) * up)


class Decoder(nn.Module):
    spec: LlamaSpec
    image_token: int

    @nn.compact
    def __call__(self, *arrays: jax.Array) -> jax.Array:
        """Takes the fields of `Prompts`, and returns the next token's logits [B, L, K]."""
        spec, (images, tokens, segments, positions, answers) = self.spec, Prompts(*arrays)
        is_image = (tokens == self.image_token)[..., None]
        placed = jnp.take_along_axis(images, (is_image.cumsum(1) - 1).clip(min=0), 1)
        words = nn.Embed(spec.vocabulary, spec.block.width, name="words")(tokens)
        x = jnp.where(is_image, placed, words)

        half = spec.block.width // spec.block.heads // 2
        phases = positions[..., None, None] / spec.rope_theta ** (jnp.arange(half) / half)
        cos, sin = jax.lax.optimization_barrier((jnp.cos(phases), jnp.sin(phases)))
        is_shared = (segments[:, None] == 0) | (segments[:, None] == segments[..., None])
        mask = (is_shared & jnp.tri(tokens.shape[1], dtype=bool))[:, None]
        for index in range(spec.layers):
            x = LlamaLayer(spec, name=f"layer_{index}")(x, cos, sin, mask)
        head = nn.Embed(spec.vocabulary, spec.block.width, name="head")(answers)
        return jnp.einsum("bld,bkd->blk", spec.norm("norm")(x), head, precision="highest")
