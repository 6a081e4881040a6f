"""OWL-ViT with its weights and its preprocessing."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from omnistvg_jax.core.arrays import pad
from omnistvg_jax.language import text
from omnistvg_jax.networks import owlvit
from omnistvg_jax.pretrained import hub, layouts

DEFAULT = "google/owlvit-base-patch32"
_REMEMBERED_TEXTS = 8192


class Patches(NamedTuple):
    """What one frame offers to any query."""

    keys: np.ndarray  # [P, D]
    offsets: np.ndarray  # [P]
    boxes_cxcywh: np.ndarray  # [P, 4]

    def logits(self, queries: np.ndarray) -> np.ndarray:
        """Returns [P, queries]."""
        return self.keys @ queries.T + self.offsets[:, None]

    def sized(self) -> np.ndarray:
        """Returns the boxes, none of which is empty."""
        return self.boxes_cxcywh.clip(min=1e-4)

    def index_of(self, box: np.ndarray) -> int:
        return int((self.sized() == box).all(1).argmax())


class Detector:
    def __init__(self, source: str = DEFAULT) -> None:
        self.source, config = source, hub.read_config(source, "owlvit")
        self.side: int = config.vision_config.image_size
        self._length, width = config.text_config.max_position_embeddings, config.projection_dim
        self._tokenize = text.Tokenizer(text.download_tokenizer(source))
        patches = owlvit.PatchEncoder(hub.vision_tower(config, fast=True), width)
        pixels = np.zeros((1, self.side, self.side, 3), np.uint8)
        self._patches = hub.load(patches, source, layouts.CLIP, pixels)
        queries = owlvit.QueryEncoder(hub.text_tower(config), width)
        self._queries = hub.load(queries, source, layouts.CLIP, np.zeros((1, 1), np.int32))
        self._query = functools.lru_cache(_REMEMBERED_TEXTS)(self._embed_text)

    def patches(self, frame: np.ndarray) -> Patches:
        square = np.asarray(Image.fromarray(frame).resize((self.side, self.side)))
        return Patches(*(np.asarray(part)[0] for part in self._patches(square[None])))

    def queries(self, texts: Sequence[str]) -> np.ndarray:
        """Returns [texts, D]. A text that is too long keeps its last words, which hold the noun."""
        return np.stack([self._query(said) for said in texts])

    def _embed_text(self, said: str) -> np.ndarray:
        first, *others = self._tokenize(said)
        ids = np.array([first, *others[1 - self._length :]], np.int32)
        return np.asarray(self._queries(pad(ids, self._length)[None]))[0]
