"""Features of each token of a sentence, from the last layer of CLIP or RoBERTa."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core.arrays import pad, stack
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import text
from omnistvg_jax.networks.backbones import roberta
from omnistvg_jax.pretrained import hub, layouts


class SentenceEncoder:
    def __init__(self, source: str) -> None:
        config, ids = hub.read_config(source, "clip", "roberta"), np.zeros((1, 1), np.int32)
        self._source, self._tokenize = source, text.Tokenizer(text.download_tokenizer(source))
        self._encode: Callable[..., Any]
        if config.model_type == "clip":
            tower = hub.text_tower(config)
            encode = hub.load(tower, source, layouts.CLIP, ids, part="text")
            self._encode, self._most = lambda tokens, _: encode(tokens), tower.spec.positions
            self.width: int = config.text_config.hidden_size
        else:
            self.width, self._most = config.hidden_size, roberta.MAX_TOKENS
            sizes = self.width, config.num_hidden_layers, config.num_attention_heads
            module = roberta.Roberta(config.vocab_size, *sizes)
            self._encode = hub.load(module, source, layouts.ROBERTA, ids, ids > 0, part="text")

    def tokens(self, sentence: str) -> np.ndarray:
        if len(ids := self._tokenize(sentence)) > self._most:
            raise UserError(
                f"The sentence has {len(ids)} tokens, and {self._source} reads {self._most}."
            )
        return np.array(ids, np.int32)

    def __call__(self, sentences: Iterable[np.ndarray], batch: int = 32) -> Iterator[np.ndarray]:
        """Yields [tokens, width] for the `tokens` of each sentence."""
        remaining = iter(sentences)
        while group := list(itertools.islice(remaining, batch)):
            length = min(-(-max(map(len, group)) // 16) * 16, self._most)
            padded = [(pad(ids, length), np.arange(length) < len(ids)) for ids in group]
            features = np.asarray(self._encode(*stack(padded, batch)))
            yield from (rows[: len(ids)] for rows, ids in zip(features, group, strict=False))
