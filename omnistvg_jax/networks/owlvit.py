"""OWL-ViT (Minderer et al.): CLIP's towers, with a box and an embedding for each patch."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.backbones.clip import TextTower, VisionTower
from omnistvg_jax.networks.layers import layer_norm
from omnistvg_jax.ops.vectors import l2_normalize


class PatchEncoder(nn.Module):
    vision: VisionTower
    width: int

    @nn.compact
    def __call__(self, pixels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns keys [B, P, width], offsets [B, P] and cxcywh boxes [B, P, 4].

        The logit of a patch for a text query is `key @ query + offset`. The keys and offsets are
        OWL-ViT's class embeddings and logit shifts, with its logit scale folded in.
        """
        tokens = self.vision(pixels)
        x = layer_norm(jnp.float32, "norm")(tokens[:, 1:] * tokens[:, :1])
        keys = l2_normalize(nn.Dense(self.width, name="class_head_dense0")(x))
        shift = nn.Dense(1, name="class_head_logit_shift")(x)
        scale = nn.elu(nn.Dense(1, name="class_head_logit_scale")(x)) + 1
        for index in range(2):
            x = nn.gelu(nn.Dense(x.shape[-1], name=f"box_head_dense{index}")(x), approximate=False)
        side = pixels.shape[1] // self.vision.patch
        corners = jnp.indices((side, side))[::-1].reshape(2, -1).T + 1
        prior = jnp.concatenate([corners, jnp.ones_like(corners)], axis=-1) / side
        bias = jnp.log(prior + 1e-4) - jnp.log1p(1e-4 - prior)
        boxes = nn.sigmoid(nn.Dense(4, name="box_head_dense2")(x) + bias)
        return keys * scale, (shift * scale)[..., 0], boxes


class QueryEncoder(nn.Module):
    text: TextTower
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps ids [B, L] to unit vectors [B, width], read at the end token (the highest id)."""
        end = self.text(tokens)[jnp.arange(len(tokens)), tokens.argmax(-1)]
        return l2_normalize(nn.Dense(self.width, use_bias=False, name="text_projection")(end))
