"""SigLIP 2 with its weights and its preprocessing: how well a text fits a picture."""

import functools

import numpy as np
from PIL import Image

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import text
from omnistvg_jax.networks import siglip
from omnistvg_jax.pretrained import hub, layouts

DEFAULT = "google/siglip2-base-patch16-224"
_FIRST_VOCABULARIES = 32_000, 250_000  # Both generations have the same `model_type`.
_REMEMBERED_TEXTS = 1024


class Scorer:
    def __init__(self, source: str = DEFAULT) -> None:
        self.source, config = source, hub.read_config(source, "siglip")
        if config.text_config.vocab_size in _FIRST_VOCABULARIES:
            raise UserError(f"{source} is a SigLIP 1, whose inputs differ. Name a SigLIP 2.")
        self.side: int = config.vision_config.image_size
        self.width: int = config.vision_config.hidden_size
        self._length: int = config.text_config.max_position_embeddings
        pictures = siglip.SiglipImageEncoder(hub.vision_tower(config, fast=True))
        pixels = np.zeros((1, self.side, self.side, 3), np.uint8)
        self._pictures = hub.load(pictures, source, layouts.SIGLIP, pixels)
        texts = siglip.SiglipTextEncoder(hub.text_tower(config), self.width)
        self._texts = hub.load(texts, source, layouts.SIGLIP, np.zeros((1, 1), np.int32))
        self._tokenize = text.Tokenizer(text.download_tokenizer(source, config))
        self._text = functools.lru_cache(_REMEMBERED_TEXTS)(self._embed_text)

    def identity(self) -> str:
        return hub.identity(self.source, dated=False)

    def embed(self, picture: Image.Image) -> np.ndarray:
        """Returns a unit vector [D]."""
        square = picture.resize((self.side, self.side), Image.Resampling.BILINEAR)
        return np.asarray(self._pictures(np.asarray(square)[None]))[0]

    def logits(self, embeddings: np.ndarray, said: str) -> np.ndarray:
        """Maps pictures' embeddings [..., D] to [...]."""
        direction, offset = self._text(said)
        return embeddings @ direction + offset

    def _embed_text(self, said: str) -> tuple[np.ndarray, np.ndarray]:
        """The padding is not masked, so it must be what the model was trained with."""
        *words, end = self._tokenize(said)
        ids = [*words[: self._length - 1], end] + [self._tokenize.padding] * self._length
        directions, offsets = self._texts(np.array([ids[: self._length]], np.int32))
        return np.asarray(directions)[0], np.asarray(offsets)[0]
