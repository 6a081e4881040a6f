"""SAM 2's prompt encoder and mask decoder. Arrays have a leading axis of N objects."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks import layers
from omnistvg_jax.networks.attention import Attention, BlockSpec, FeedForwardBlock
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.networks.sam.hiera import STRIDE, WIDTH, Features, gelu

_UNUSED = -10
# The labels of a prompt's three tokens: 1 is a click, 2 and 3 are corners, and -1 is not a point.
BOX, CLICK, NO_PROMPT = (2, 3, -1), (1, -1, _UNUSED), (-1, -1, _UNUSED)
_MASKS = 4  # One for a prompt that is not ambiguous, and three for one that is.
_ABSENT_LOGIT = -1024.0
_STABILITY_MARGIN, _MIN_STABILITY = 0.05, 0.98
_TOKENS, _CROSS = BlockSpec(WIDTH, 8, 2048), BlockSpec(WIDTH // 2, 8, 0)


class Decoded(NamedTuple):
    logits: jax.Array  # [N, side / 4, side / 4]
    quality: jax.Array  # [N] the IoU that the model expects of each mask
    presence: jax.Array  # [N] a logit, which is negative where the object is hidden or gone


class PromptEncoder(nn.Module):
    @nn.compact
    def __call__(
        self, points: jax.Array, labels: jax.Array, cells: int
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Embeds points [N, 3, 2], whose x and y are fractions of the frame.

        Returns their tokens, the cells' position embeddings, and the embedding of "no mask".
        """
        frequencies = self.param("positional_embedding", nn.initializers.normal(1), (2, WIDTH // 2))

        def fourier(xy: jax.Array) -> jax.Array:
            phases = 2 * jnp.pi * ((2 * xy - 1)[..., None] * frequencies).sum(-2)
            return jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1)

        kinds = nn.Embed(4, WIDTH, name="point_embed")(labels.clip(0))
        tokens = fourier(points + 0.5 / (cells * STRIDE)) + kinds
        padding = nn.Embed(1, WIDTH, name="not_a_point_embed").embedding
        centres = (jnp.indices((cells, cells))[::-1].reshape(2, -1).T + 0.5) / cells
        no_mask = nn.Embed(1, WIDTH, name="no_mask_embed").embedding
        return jnp.where(labels[..., None] < 0, padding, tokens), fourier(centres), no_mask


def _cross(
    name: str, x: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, mask: Any = None
) -> jax.Array:
    update = Attention(_CROSS, output_width=WIDTH, name=name)(query, key, value, mask=mask)
    return layers.layer_norm(jnp.float32, f"{name}_norm")(x + update)


class TwoWayLayer(nn.Module):
    """The tokens attend to each other and to the image, and then the image attends to them."""

    is_first: bool

    @nn.compact
    def __call__(
        self, x: jax.Array, image: jax.Array, prompt: jax.Array, grid: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        query = x if self.is_first else x + prompt
        update = Attention(_TOKENS, name="self")(query, query, x, mask=mask)
        x = layers.layer_norm(jnp.float32, "self_norm")(update if self.is_first else x + update)
        x = _cross("to_image", x, x + prompt, image + grid, image)
        x = FeedForwardBlock(_TOKENS, name="feedforward")(x)
        return x, _cross("to_tokens", image, image + grid, x + prompt, x, mask=mask)


class Upscaling(nn.Module):
    """A transposed convolution of size 2 and stride 2, as one matrix product."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        count, side, _, channels = x.shape
        kernel = self.param("kernel", nn.initializers.normal(), (2, 2, self.features, channels))
        y = layers.flat_matmul(x, kernel.reshape(-1, channels).T)
        y = y.reshape(count, side, side, 2, -1).swapaxes(2, 3)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return y.reshape(count, 2 * side, 2 * side, -1) + bias


class MaskDecoder(nn.Module):
    @nn.compact
    def __call__(
        self, frame: Features, image: jax.Array, points: jax.Array, labels: jax.Array
    ) -> tuple[Decoded, jax.Array]:
        """`image` [N, cells, D] is conditioned on memory. Also returns the object pointers."""
        count, cells = len(image), len(frame.embedding)
        sparse, grid, no_mask = PromptEncoder(name="prompt")(points, labels, cells)
        sizes = {"obj_score_token": 1, "iou_token": 1, "mask_tokens": _MASKS}
        outputs = jnp.concatenate([nn.Embed(n, WIDTH, name=k).embedding for k, n in sizes.items()])
        x = prompt = jnp.concatenate([jnp.tile(outputs, (count, 1, 1)), sparse], 1)
        mask = jnp.pad(labels != _UNUSED, ((0, 0), (len(outputs), 0)), constant_values=True)
        image += no_mask
        for index in range(2):
            layer = TwoWayLayer(is_first=index == 0, name=f"layer_{index}")
            x, image = layer(x, image, prompt, grid, mask[:, None, None])
        x = _cross("to_image", x, x + prompt, image + grid, image)

        maps = Upscaling(WIDTH // 4, name="upscale_conv1")(image.reshape(count, cells, cells, -1))
        maps = gelu(nn.LayerNorm(name="upscale_layer_norm")(maps + frame.middle))
        maps = gelu(Upscaling(WIDTH // 8, name="upscale_conv2")(maps) + frame.fine)
        tokens = x[:, 2 : 2 + _MASKS]
        filters = [MLP(WIDTH // 8, 3, name=f"filter_{n}")(tokens[:, n]) for n in range(_MASKS)]
        logits = jnp.einsum("nmc,nyxc->nmyx", jnp.stack(filters, 1), maps)
        quality = nn.sigmoid(MLP(_MASKS, 3, name="quality")(x[:, 1]))
        presence = MLP(1, 3, name="presence")(x[:, 0])[:, 0]

        # A box takes the first mask unless that is unstable, and keeps its token in any case.
        rows, is_box, best = jnp.arange(count), labels[:, 0] == BOX[0], quality[:, 1:].argmax(1) + 1
        sure, possible = ((logits[:, 0] > s * _STABILITY_MARGIN).sum((1, 2)) for s in (1, -1))
        chosen = jnp.where(is_box & (sure >= _MIN_STABILITY * possible), 0, best)
        pointer = MLP(WIDTH, 3, name="pointer")(tokens[rows, jnp.where(is_box, 0, best)])
        logits = jnp.where(presence[:, None, None] > 0, logits[rows, chosen], _ABSENT_LOGIT)
        return Decoded(logits, quality[rows, chosen], presence), pointer
