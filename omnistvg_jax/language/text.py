"""Tokenizers. A run stores its tokenizer as JSON, so that evaluation downloads nothing."""

import json
from collections.abc import Iterable

from omnistvg_jax.core import hub_files, optional
from omnistvg_jax.core.errors import UserError, first_line

_EXTRA_FILES = "config.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt"


def download_tokenizer(name: str, config: object = None) -> str:
    """Returns the tokenizer of a hub model or a folder as JSON. Its `config` may be given."""
    transformers = optional.require("transformers", "A pretrained tokenizer")
    try:
        folder = hub_files.folder(
            name, "tokenizer.json", "vocab.json", "vocab.txt", beside=_EXTRA_FILES
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
        return tokenizer.backend_tokenizer.to_str()
    except (OSError, ValueError, ImportError, AttributeError) as error:
        advice = (
            "" if config else " Set --config.model.tokenizer to a hub name, a folder or 'words'."
        )
        raise UserError(
            f"Cannot load the tokenizer {name!r}: {first_line(error)}.{advice}"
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


def extend_vocabulary(stored: str, sentences: Iterable[str], capacity: int) -> str:
    """Adds new words to a tokenizer from `fit_tokenizer`, up to `capacity` tokens in all."""
    if (content := json.loads(stored))["model"]["type"] != "WordLevel":
        return stored
    known = content["model"]["vocab"]
    new = sorted(json.loads(fit_tokenizer(sentences))["model"]["vocab"].keys() - known.keys())
    if len(known) + len(new) > capacity:
        raise UserError(
            f"The run in init_from knows {len(known)} words and has room for {capacity}, but this "
            f"data has {len(new)} more, such as {new[0]!r}. Start from a run with a pretrained "
            "model.tokenizer or a larger model.text.vocabulary, or without init_from."
        )
    known.update({word: token for token, word in enumerate(new, len(known))})
    return json.dumps(content) if new else stored


class Tokenizer:
    def __init__(self, stored: str, *, cased: bool = False) -> None:
        self._cased = cased
        tokenizers = optional.require("tokenizers", "Reading sentences")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(stored)
        except Exception as error:  # The library raises no narrower exception.
            raise UserError(f"The tokenizer cannot be read: {first_line(error)}.") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary: int = self._tokenizer.get_vocab_size()
        self.padding: int = self._tokenizer.token_to_id("<pad>") or 0

    def __call__(self, sentence: str) -> list[int]:
        return self._tokenizer.encode(_normalize(sentence, self._cased)).ids

    def verbatim(self, text: str) -> list[int]:
        """Keeps the text's spaces and letter case, as a chat template needs."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def words(self, sentence: str) -> list[int]:
        """Returns the position of each token's word, or -1 for a special token such as <s>."""
        encoding = self._tokenizer.encode(text := _normalize(sentence, self._cased))
        # A token may begin with the space before its word, so its end decides.
        ends = zip(encoding.offsets, encoding.special_tokens_mask, strict=True)
        return [-1 if special else text.count(" ", 0, end) for (_, end), special in ends]


def _normalize(sentence: str, cased: bool = False) -> str:
    return " ".join((sentence if cased else sentence.lower()).split())
