"""The image-text scorer: SigLIP 2 with its weights and its preprocessing."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from omnistvg_jax.core import threads
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import text
from omnistvg_jax.networks import siglip
from omnistvg_jax.pretrained import hub, layouts, model_configs

DEFAULT = "google/siglip2-base-patch16-224"
_SIGLIP_1_VOCABULARIES = 32_000, 250_000  # Both generations have the same `model_type`.
_CACHED_TEXTS = 1024


class Scorer:
    def __init__(self, source: str = DEFAULT, devices: Devices | None = None) -> None:
        """Images are shared among the `devices`. The default is all local devices."""
        self.source, config = source, model_configs.read(source, "siglip")
        if config.text_config.vocab_size in _SIGLIP_1_VOCABULARIES:
            raise UserError(f"{source} is a SigLIP 1, whose inputs differ. Name a SigLIP 2.")
        self.side: int = config.vision_config.image_size  # Of the square input, in pixels.
        self.width: int = config.vision_config.hidden_size
        self._length: int = config.text_config.max_position_embeddings
        images = siglip.SiglipImageEncoder(hub.vision_tower(config, low_precision=True))
        pixels = np.zeros((self.side, self.side, 3), np.uint8)
        devices = devices or hub.local_devices()
        self._images = hub.Tower(images, source, layouts.SIGLIP, pixels, devices=devices)
        texts = siglip.SiglipTextEncoder(hub.text_tower(config), self.width)
        self._texts = hub.Tower(texts, source, layouts.SIGLIP, np.zeros(1, np.int32))
        self._tokenize = text.Tokenizer(text.read_tokenizer(source))
        self._cached_text = functools.lru_cache(_CACHED_TEXTS)(self._embed_text)

    def identity(self) -> str:
        return hub.identity(self.source, dated=False)

    def embed_all(self, images: Iterable[Image.Image]) -> Iterator[np.ndarray]:
        """Yields a unit vector [D] for each image."""
        squares = threads.map_ahead(self._resize, map(_decoded, images))
        return self._images(squares, hub.images_per_device())

    def logits(self, embeddings: np.ndarray, prompt: str) -> np.ndarray:
        """Maps image embeddings [..., D] to their logits [...] for a text."""
        text_embedding, bias = self._cached_text(prompt)
        return embeddings @ text_embedding + bias

    def _resize(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR))

    def _embed_text(self, prompt: str) -> tuple[np.ndarray, np.ndarray]:
        """SigLIP does not mask padding, so a text is padded to the length used in training."""
        *words, end = self._tokenize(prompt)
        ids = [*words[: self._length - 1], end] + [self._tokenize.padding] * self._length
        return next(self._texts([np.array(ids[: self._length], np.int32)]))


def _decoded(image: Image.Image) -> Image.Image:
    """Two threads cannot share an image that Pillow has only opened."""
    image.load()
    return image
