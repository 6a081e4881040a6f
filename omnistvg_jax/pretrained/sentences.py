"""Features of each token of a sentence, from the last layer of CLIP or RoBERTa."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from omnistvg_jax.core.arrays import pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import text
from omnistvg_jax.networks.backbones import roberta
from omnistvg_jax.pretrained import hub, layouts, model_configs


class SentenceEncoder:
    def __init__(self, source: str) -> None:
        config, ids = model_configs.read(source, "clip", "roberta"), np.zeros(1, np.int32)
        self._source, self._tokenize = source, text.Tokenizer(text.download_tokenizer(source))
        self._is_causal = config.model_type == "clip"  # Then padding needs no mask.
        if self._is_causal:
            self.width: int = config.text_config.hidden_size
            self._max_tokens = config.text_config.max_position_embeddings
            self._tower = hub.Tower(hub.text_tower(config), source, layouts.CLIP, ids, part="text")
        else:
            self.width, self._max_tokens = config.hidden_size, roberta.MAX_TOKENS
            sizes = self.width, config.num_hidden_layers, config.num_attention_heads
            module = roberta.Roberta(config.vocab_size, *sizes)
            self._tower = hub.Tower(module, source, layouts.ROBERTA, (ids, ids > 0), part="text")

    def tokens(self, sentence: str) -> np.ndarray:
        if len(ids := self._tokenize(sentence)) > self._max_tokens:
            raise UserError(
                f"The sentence has {len(ids)} tokens, and {self._source} reads {self._max_tokens}."
            )
        return np.array(ids, np.int32)

    def __call__(self, sentences: Iterable[np.ndarray], batch: int = 32) -> Iterator[np.ndarray]:
        """Yields features [tokens, width] for the `tokens` of each sentence."""
        remaining = iter(sentences)
        while group := list(itertools.islice(remaining, batch)):
            length = min(-(-max(map(len, group)) // 16) * 16, self._max_tokens)
            padded = [(pad(ids, length), np.arange(length) < len(ids)) for ids in group]
            features = self._tower([x[0] if self._is_causal else x for x in padded], batch)
            yield from (rows[: len(ids)] for rows, ids in zip(features, group, strict=True))
