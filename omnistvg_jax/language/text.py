"""Tokenizers. A run stores its tokenizer as JSON, so that evaluation downloads nothing."""

import json
import pathlib
from collections.abc import Iterable

from omnistvg_jax.core import hub_files, optional
from omnistvg_jax.core.errors import UserError, first_line

_EXTRA_FILES = "config.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt"
_FILES = "tokenizer.json", "vocab.json", "vocab.txt"
_CLIP_START, _CLIP_END = "<|startoftext|>", "<|endoftext|>"
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


def download_tokenizer(name: str) -> str:
    """Returns the tokenizer of any hub model or folder as JSON, by way of transformers."""
    transformers = optional.require("transformers", "A pretrained tokenizer")
    try:
        folder = hub_files.folder(name, *_FILES, beside=_EXTRA_FILES)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return tokenizer.backend_tokenizer.to_str()
    except (OSError, ValueError, ImportError, AttributeError) as error:
        raise UserError(
            f"Cannot load the tokenizer {name!r}: {first_line(error)}. Set "
            "--config.model.tokenizer to a hub name, a folder or 'words'."
        ) from error


def read_tokenizer(name: str, *, owlvit: bool = False) -> str:
    """Returns a model's tokenizer.json. Unlike transformers, this does not import PyTorch.

    The published OWL-ViT has no such file, so with `owlvit` it is made from the vocabulary.
    """
    try:
        folder = pathlib.Path(hub_files.folder(name, *_FILES, beside=_EXTRA_FILES))
        if owlvit and not (folder / "tokenizer.json").exists():
            return _owlvit_tokenizer(folder)
        return (folder / "tokenizer.json").read_text("utf-8")
    except MemoryError:
        raise
    except Exception as error:  # The tokenizers library raises no narrower exception.
        raise UserError(f"Cannot load the tokenizer {name!r}: {first_line(error)}.") from error


def _owlvit_tokenizer(folder: pathlib.Path) -> str:
    """Builds CLIP's byte-pair encoding, with "!" as the padding."""
    tokenizers = optional.require("tokenizers", "Reading sentences")
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    pairs = tokenizers.models.BPE.from_file(*files, unk_token=_CLIP_END, end_of_word_suffix="</w>")
    tokenizer, steps = tokenizers.Tokenizer(pairs), tokenizers.pre_tokenizers
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    words = steps.Split(tokenizers.Regex(_CLIP_WORDS), "removed", invert=True)
    tokenizer.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(add_prefix_space=False)])
    tokenizer.add_special_tokens(["!", _CLIP_START, _CLIP_END])
    ends = ((token, tokenizer.token_to_id(token)) for token in (_CLIP_END, _CLIP_START))
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(*ends)
    return tokenizer.to_str()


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
