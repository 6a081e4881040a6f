"""SAM 2's steps: encode a frame, condition it on memory, then decode and remember the masks."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.sam import decoder, hiera, memory
from omnistvg_jax.networks.sam.decoder import Decoded
from omnistvg_jax.networks.sam.hiera import WIDTH, Features
from omnistvg_jax.networks.sam.memory import CHANNELS, MemoryBank


class Sam(nn.Module):
    hiera: hiera.HieraSpec
    bfloat16_matmuls: bool = False  # The mask decoder is small, and stays in float32.

    def setup(self) -> None:
        spec = BlockSpec(WIDTH, 1, 2048, bfloat16_matmuls=self.bfloat16_matmuls)
        self.image_encoder = hiera.ImageEncoder(self.hiera, spec)
        self.mask_decoder = decoder.MaskDecoder()
        self.memory_encoder = memory.MemoryEncoder(spec)
        self.memory_attention = memory.MemoryAttention(spec)
        self.no_memory = self._embedding("no_memory_embedding", 1, 1, WIDTH)
        self.no_pointer = self._embedding("no_object_pointer", 1, WIDTH)
        self.occluded = self._embedding("occlusion_spatial_embedding_parameter", 1, CHANNELS)
        self.times = self._embedding(
            "memory_temporal_positional_encoding", memory.FRAMES, 1, 1, CHANNELS
        )

    @nn.nowrap
    def _embedding(self, name: str, *shape: int) -> jax.Array:
        return self.param(name, nn.initializers.zeros, shape)

    def __call__(self, pixels: jax.Array, bank: MemoryBank) -> tuple[Decoded, MemoryBank]:
        """Follows the objects into one more frame."""
        frame, labels = self.encode(pixels), jnp.tile(jnp.array(decoder.NO_PROMPT), (1, 1))
        return self.segment(frame, self.attend(frame, bank), jnp.zeros((1, 3, 2)), labels, bank)

    def encode(self, pixels: jax.Array) -> Features:
        return self.image_encoder(pixels)

    def without_memory(self, frame: Features) -> jax.Array:
        """Stands in for `attend` in the frame of an object's prompt."""
        return frame.embedding.reshape(1, -1, WIDTH) + self.no_memory

    def attend(self, frame: Features, bank: MemoryBank) -> jax.Array:
        return self.memory_attention(frame.embedding, bank, self.times[:, 0])

    def segment(
        self,
        frame: Features,
        conditioned: jax.Array,
        points: jax.Array,
        labels: jax.Array,
        bank: MemoryBank,
    ) -> tuple[Decoded, MemoryBank]:
        """Decodes the masks, and adds them to the bank. A bank at step 0 takes its prompt."""
        decoded, pointers = self.mask_decoder(frame, conditioned, points, labels)
        maps = self.memory_encoder(frame.embedding, decoded.logits, prompted := bank.steps == 0)
        is_absent = decoded.presence[:, None] <= 0
        maps = (maps + is_absent[..., None] * self.occluded).astype(bank.maps.dtype)
        pointers = jnp.where(is_absent, self.no_pointer, pointers)

        @jax.vmap
        def push(slots: jax.Array, new: jax.Array, prompted: jax.Array) -> jax.Array:
            first = jnp.where(prompted, new, slots[0])
            return jnp.concatenate([first[None], new[None], slots[1:-1]])

        maps, pointers = push(bank.maps, maps, prompted), push(bank.pointers, pointers, prompted)
        return decoded, MemoryBank(maps, pointers, bank.steps + 1)
