"""Sentences to token ids. A run keeps its tokenizer as JSON, so evaluation downloads nothing."""

import logging
from collections.abc import Iterable

from omnistvg_jax.core import hub_files, optional
from omnistvg_jax.core.errors import UserError, first_line

_log = logging.getLogger(__name__)
_BESIDE = "config.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt"


def download_tokenizer(name: str, config: object = None) -> str:
    """Returns the JSON of the tokenizer of a hub model or a folder, whose config may be at hand."""
    transformers = optional.require("transformers", "A pretrained tokenizer")
    try:
        place = name
        if hub_files.is_pinned(name):
            place = str(
                hub_files.fetch(name, "tokenizer.json", "vocab.json", beside=_BESIDE).parent
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            place, config=config, trust_remote_code=False
        )
        return tokenizer.backend_tokenizer.to_str()
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the tokenizer {name!r}: {first_line(error)}. "
            "Set --config.model.tokenizer to a hub name, a folder or 'words'."
        ) from error


def fit_tokenizer(sentences: Iterable[str]) -> str:
    """Returns the JSON of a tokenizer with one token for each word of `sentences`."""
    tokenizers = optional.require("tokenizers", "Reading sentences")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=2**30, special_tokens=["<unk>"], show_progress=False
    )
    tokenizer.train_from_iterator(map(_normalize, sentences), trainer)
    return tokenizer.to_str()


def warn_of_unknown_words(stored: str, sentences: Iterable[str]) -> None:
    tokenizer = optional.require("tokenizers", "Reading sentences").Tokenizer.from_str(stored)
    unknown, words = tokenizer.token_to_id("<unk>"), set()
    for sentence in map(_normalize, sentences):
        encoding = tokenizer.encode(sentence)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        words |= {sentence[start:end] for token, (start, end) in spans if token == unknown}
    if words:
        _log.warning(
            "The tokenizer cannot tell %d words apart, such as %r.", len(words), min(words)
        )


class Tokenizer:
    def __init__(self, stored: str) -> None:
        tokenizers = optional.require("tokenizers", "Reading sentences")
        self._tokenizer = tokenizers.Tokenizer.from_str(stored)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary: int = self._tokenizer.get_vocab_size()
        self.padding: int = self._tokenizer.token_to_id("<pad>") or 0

    def __call__(self, sentence: str) -> list[int]:
        return self._tokenizer.encode(_normalize(sentence)).ids

    def words(self, sentence: str) -> list[int]:
        """Returns each token's whitespace-separated word, or -1 for a marker such as <s>."""
        encoding = self._tokenizer.encode(text := _normalize(sentence))
        # A token may begin with the space before its word, so its end is the one to go by.
        ends = zip(encoding.offsets, encoding.special_tokens_mask, strict=True)
        return [-1 if marker else text.count(" ", 0, end) for (_, end), marker in ends]


def _normalize(sentence: str) -> str:
    return " ".join(sentence.lower().split())
