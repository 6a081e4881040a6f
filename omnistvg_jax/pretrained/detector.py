"""The open-vocabulary detector: OWL-ViT with its weights and its preprocessing."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from omnistvg_jax.core import threads
from omnistvg_jax.core.arrays import pad
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.language import text
from omnistvg_jax.networks import owlvit
from omnistvg_jax.pretrained import hub, layouts, model_configs

DEFAULT = "google/owlvit-base-patch32"
_CACHED_TEXTS = 8192


class Patches(NamedTuple):
    """OWL-ViT's outputs for the P patches of one frame, which do not depend on any text."""

    keys: np.ndarray  # [P, D] class embeddings, multiplied by the learned logit scale
    offsets: np.ndarray  # [P] the learned logit shift, multiplied by that scale
    boxes_cxcywh: np.ndarray  # [P, 4]

    def logits(self, text_embeddings: np.ndarray) -> np.ndarray:
        """Maps [texts, D] to [P, texts]."""
        return self.keys @ text_embeddings.T + self.offsets[:, None]


class Detector:
    def __init__(self, source: str = DEFAULT, devices: Devices | None = None) -> None:
        """Frames are shared among the `devices`. The default is all local devices."""
        self.source, config = source, model_configs.read(source, "owlvit")
        self._size = (config.vision_config.image_size,) * 2
        self._length, width = config.text_config.max_position_embeddings, config.projection_dim
        self._tokenize = text.Tokenizer(text.read_tokenizer(source, owlvit=True))
        images = owlvit.PatchEncoder(hub.vision_tower(config, low_precision=True), width)
        pixels = np.zeros((*self._size, 3), np.uint8)
        devices = devices or hub.local_devices()
        self._images = hub.Tower(images, source, layouts.CLIP, pixels, devices=devices)
        texts = owlvit.QueryEncoder(hub.text_tower(config), width)
        self._texts = hub.Tower(texts, source, layouts.CLIP, np.zeros(1, np.int32))
        self._cached_text = functools.lru_cache(_CACHED_TEXTS)(self._embed_text)

    def detect(self, frames: Iterable[np.ndarray]) -> Iterator[Patches]:
        """Yields the patches of each RGB frame. No box has a side of 0."""
        squares = threads.map_ahead(self._resize, frames)
        for keys, offsets, cxcywh in self._images(squares, hub.images_per_device()):
            yield Patches(keys, offsets, cxcywh.clip(min=1e-4))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns [texts, D]. A text that is too long keeps its last words, which hold the noun."""
        return np.stack(list(map(self._cached_text, texts)))

    def _resize(self, frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize(self._size))

    def _embed_text(self, prompt: str) -> np.ndarray:
        first, *others = self._tokenize(prompt)
        ids = np.array([first, *others[1 - self._length :]], np.int32)
        return next(self._texts([pad(ids, self._length)]))
