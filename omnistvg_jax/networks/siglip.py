"""SigLIP 2 (Zhai et al.; Tschannen et al.), at a fixed resolution.

The logit of an image for a text is the dot product of their embeddings plus the text's offset.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.attention import Attention
from omnistvg_jax.networks.backbones.clip import TextTower, VisionTower, feed_forward
from omnistvg_jax.ops.vectors import l2_normalize


class SiglipImageEncoder(nn.Module):
    vision: VisionTower

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Maps uint8 RGB [B, H, W, 3] to unit vectors [B, D], by attention pooling."""
        spec, tokens = self.vision.spec, self.vision(pixels)
        probe = self.param("probe", nn.initializers.normal(0.02), (1, 1, spec.block.width))
        probes = jnp.repeat(probe, len(tokens), axis=0)
        pooled = Attention(spec.block, name="attention")(probes, tokens, tokens)
        return l2_normalize(feed_forward(spec, pooled)[:, 0])


class SiglipTextEncoder(nn.Module):
    text: TextTower
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps ids [B, L], padded to the full length, to embeddings [B, width] and offsets [B]."""
        direction = l2_normalize(nn.Dense(self.width, name="head")(self.text(tokens)[:, -1]))
        scale = self.param("logit_scale", nn.initializers.zeros, (1,))
        offset = self.param("logit_bias", nn.initializers.zeros, (1,))
        return direction * jnp.exp(scale), jnp.repeat(offset, len(tokens))
