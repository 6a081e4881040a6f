"""The video segmenter: SAM 2.1 with its weights, its preprocessing and its compiled steps."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from omnistvg_jax.core import xla_workarounds
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.sam import decoder, hiera, memory
from omnistvg_jax.networks.sam.decoder import Decoded
from omnistvg_jax.networks.sam.hiera import Features
from omnistvg_jax.networks.sam.memory import MemoryBank
from omnistvg_jax.networks.sam.model import Sam
from omnistvg_jax.pretrained import hub, layouts, model_configs

DEFAULT = "facebook/sam2.1-hiera-tiny"
TRAINED_SIDE = 1024
_MAX_BATCH = 8
Step = tuple[Decoded, MemoryBank]  # One object's mask in a frame, and its memory with that frame.


class Segmenter:
    def __init__(self, source: str = DEFAULT, side: int = TRAINED_SIDE) -> None:
        """Frames are resized to a square of `side` pixels."""
        self.source, self.side, config = source, side, model_configs.read(source, "sam2_video")
        if not config.enable_occlusion_spatial_embedding:
            raise UserError(f"{source} is a SAM 2.0, whose memory differs. Name a SAM 2.1.")
        low_precision = precision.use_cpu_bfloat16() or precision.resolve_dtype("auto") != "float32"
        model = Sam(_hiera_spec(config.vision_config.backbone_config), low_precision)
        cells = (side // hiera.STRIDE) ** 2
        self._empty = MemoryBank(
            jnp.zeros((1, memory.FRAMES, cells, memory.CHANNELS), jnp.bfloat16),
            jnp.zeros((1, memory.POINTERS, hiera.WIDTH)),
            jnp.zeros(1, jnp.int32),
        )
        inputs = np.zeros((side, side, 3), np.uint8), self._empty
        params = jax.device_put({"params": hub.read_params(model, source, layouts.SAM, inputs)})
        options = xla_workarounds.compiler_options(jax.default_backend())

        def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
            apply = jax.jit(functools.partial(model.apply, method=method), compiler_options=options)
            return functools.partial(apply, params)

        self._encode, self._attend = compiled(Sam.encode), compiled(_attend)
        self._segment, self._without_memory = compiled(_segment), compiled(Sam.without_memory)
        # A batch is no faster on a CPU, and each size of batch is compiled anew.
        self.max_batch = 1 if jax.default_backend() == "cpu" else _MAX_BATCH

    def resize(self, rgb: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(rgb).resize((self.side,) * 2, Image.Resampling.BILINEAR))

    def encode(self, square: np.ndarray) -> Features:
        """Takes a frame from `resize`."""
        return self._encode(square)

    def prompt(self, frame: Features, place: np.ndarray) -> Step:
        """Starts an object from a box (x1, y1, x2, y2) or a point, in fractions of the frame."""
        points = np.pad(np.float32(place), (0, 6 - len(place))).reshape(1, 3, 2)
        labels = np.array([decoder.BOX if len(place) == 4 else decoder.CLICK], np.int32)
        return self._segment(frame, self._without_memory(frame), points, labels, [self._empty])[0]

    def track(self, frame: Features, banks: Sequence[MemoryBank]) -> Iterator[Step]:
        """Follows objects into the next frame, in batches whose sizes are powers of two."""
        while banks:
            count = 1 << min(len(banks), self.max_batch).bit_length() - 1
            batch, banks = list(banks[:count]), banks[count:]
            points = np.zeros((count, 3, 2), np.float32)
            labels = np.array([decoder.NO_PROMPT] * count, np.int32)
            yield from self._segment(frame, self._attend(frame, batch), points, labels, batch)


def _hiera_spec(config: Any) -> hiera.HieraSpec:
    return hiera.HieraSpec(
        tuple(config.embed_dim_per_stage),
        tuple(config.blocks_per_stage),
        tuple(config.num_attention_heads_per_stage),
        tuple(config.window_size_per_stage),
        tuple(config.global_attention_blocks),
        config.window_positional_embedding_background_size[0],
    )


def _join(banks: list[MemoryBank]) -> MemoryBank:
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *banks)


def _attend(model: Sam, frame: Features, banks: list[MemoryBank]) -> jax.Array:
    return model.attend(frame, _join(banks))


def _segment(
    model: Sam, frame: Features, image: Any, points: Any, labels: Any, banks: list[MemoryBank]
) -> list[Step]:
    decoded, bank = model.segment(frame, image, points, labels, _join(banks))
    return [
        (Decoded(*(x[row] for x in decoded)), MemoryBank(*(x[row, None] for x in bank)))
        for row in range(len(banks))
    ]
