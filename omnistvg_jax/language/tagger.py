"""A part-of-speech tagger for English captions: a small conditional random field (CRF)."""

import dataclasses
import enum
import functools
import itertools
import pathlib
import re
import threading
from collections.abc import Container, Sequence

import lemminflect
import pycrfsuite

from omnistvg_jax.language.words import NUMBERS, PLURALS, PREPOSITIONS

MODEL = pathlib.Path(__file__).with_name("tagger.crfsuite")  # `train_tagger.py` writes it.
_TOKEN = re.compile(r"\w+(?:['\u2019-]\w+)*(?:(?<=s)['\u2019])?|[,;:.!?()&]")
_LOCK = threading.Lock()  # CRFsuite's tagger is not thread-safe.


class Tag(enum.StrEnum):
    DETERMINER = enum.auto()
    NUMBER = enum.auto()
    MODIFIER = enum.auto()  # Any other word of a noun phrase before its head.
    HEAD = enum.auto()  # The head noun of a noun phrase.
    PRONOUN = enum.auto()
    VERB = enum.auto()
    AUXILIARY = enum.auto()
    PREPOSITION = enum.auto()
    ADJECTIVE = enum.auto()  # Outside a noun phrase.
    ADVERB = enum.auto()
    CONJUNCTION = "join"  # "And", "or" or a comma. The value is the stored CRF's label.
    CLAUSE = enum.auto()  # A subordinating conjunction, or other punctuation.


@dataclasses.dataclass(frozen=True)
class Token:
    text: str
    position: int  # Of its whitespace-separated word.
    tag: Tag

    @property
    def word(self) -> str:
        return normalize(self.text)

    @property
    def is_word(self) -> bool:
        return self.word[0].isalnum()

    def lemma(self, part_of_speech: str) -> str:
        return lemma(self.word, part_of_speech)


def lemma(word: str, part_of_speech: str) -> str:
    """Returns a word's dictionary form as a part of speech, such as "NOUN" or "VERB"."""
    return _lemmas(word).get(part_of_speech, (word,))[0]


def may_be(word: str, part_of_speech: str) -> bool:
    return part_of_speech in _lemmas(word)


def is_plural(word: str) -> bool:
    """Tells whether a word can be a plural, as "dogs" and "sheep" can."""
    return word in PLURALS or lemminflect.getInflection(lemma(word, "NOUN"), "NNS")[:1] == (word,)


def normalize(text: str) -> str:
    return text.lower().replace("\u2019", "'").replace("&", "and")


def tokenize(text: str) -> list[tuple[str, int]]:
    """Returns each word or punctuation mark, with the position of its whitespace-separated word."""
    return [(token, n) for n, word in enumerate(text.split()) for token in _TOKEN.findall(word)]


def tag(text: str, first: int = 0) -> list[Token]:
    """Returns the tagged tokens of a text. Their positions count from `first`."""
    tokens = tokenize(text)
    inputs = features(words := [normalize(token) for token, _ in tokens])
    with _LOCK:
        labels = _tagger().tag(inputs)
    tags = _correct_tags(words, [Tag(label.lower()) for label in labels])
    return [Token(token, first + n, t) for (token, n), t in zip(tokens, tags, strict=True)]


def _correct_tags(words: list[str], tags: list[Tag]) -> list[Tag]:
    """Corrects the CRF's tags where grammar forbids a noun."""
    after_number, noun_tags = False, (Tag.HEAD, Tag.MODIFIER)
    for at in range(1, len(words)):
        word, before = words[at], tags[max(at - 2, 0) : at]
        after_number &= before[-1] in noun_tags
        after_number |= NUMBERS.get(words[at - 1], 0) > 1
        if tags[at] not in noun_tags:
            continue
        is_verb = tags[at] == Tag.HEAD and may_be(word, "VERB") and at > 1
        if word in PREPOSITIONS and before[-1] in noun_tags:
            tags[at - 1 : at + 1] = Tag.HEAD, Tag.PREPOSITION
        elif is_verb and before == [Tag.VERB, Tag.CONJUNCTION]:  # "Skates and jumps".
            same_ending = _word_classes(word)[-1] == _word_classes(words[at - 2])[-1]
            tags[at] = Tag.VERB if same_ending else Tag.HEAD
        elif is_verb and after_number and not is_plural(word) and is_plural(words[at - 1]):
            tags[at - 1 : at + 1] = Tag.HEAD, Tag.VERB  # "Three sheep graze".
    return tags


def features(words: Sequence[str], hidden: Container[int] = ()) -> list[list[str]]:
    """Returns the CRF's features for each word. The words at `hidden` are treated as unknown."""
    edge, count = ["^"] * 3, len(words)
    count -= words[-1:] == ["."]  # Captions end with a full stop or not, and mean the same.
    seen = edge + ["?" if n in hidden else word for n, word in enumerate(words[:count])] + edge * 2
    classes = edge + [_word_classes(word) for word in words[:count]] + edge * 2

    # The last article or preposition, as "a" tells that "a brown bear walks" ends in no plural.
    leads = list(itertools.accumulate(seen, _last_function_word))

    def describe(at: int) -> list[str]:
        return [
            *(f"w{step}={seen[at + step]}" for step in range(-2, 3)),
            *(f"k{step}={classes[at + step]}" for step in range(-2, 3)),
            *(f"is={kind}" for kind in classes[at].split("+")),
            *(f"before={kind}" for kind in classes[at - 1].split("+")),
            *(f"after={kind}" for kind in classes[at + 1].split("+")),
            *(f"k,k{step}={classes[at]},{classes[at + step]}" for step in (-1, 1)),
            *(f"k,w{step}={classes[at]},{seen[at + step]}" for step in (-2, -1, 1)),
            *(f"w,k{step}={seen[at]},{classes[at + step]}" for step in (-1, 1)),
            f"k,lead={classes[at]},{leads[at - 1]}",
            f"k1,lead={classes[at + 1]},{leads[at - 1]}",
            f"k-1,k1={classes[at - 1]},{classes[at + 1]}",
            f"end={words[at - 3][-3:]}",
        ]

    return [describe(at + 3) for at in range(len(words))]


@functools.lru_cache(2**16)
def _lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """A word that the dictionary lacks is a noun, unless its ending says otherwise."""
    if known := lemminflect.getAllLemmas(word):
        return known
    if ending := re.fullmatch(r".{3,}(ing|ed|ly)", word):
        return {"ADV" if ending[1] == "ly" else "VERB": (word,)}
    plural = re.fullmatch(r"(.{2,}[^su'])s", word)
    return {"NOUN": (plural[1] if plural else word,)}


def _last_function_word(before: str, word: str) -> str:
    """Takes a short word that the dictionary lacks for an article or a preposition."""
    return word if len(word) <= 4 and word != "?" and not _in_dictionary(word) else before


@functools.lru_cache(2**16)
def _in_dictionary(word: str) -> bool:
    return bool(lemminflect.getAllLemmas(word).keys() - {"ADV"})


def _word_classes(word: str) -> str:
    """Returns all of a word's possible parts of speech, such as "NOUNs+VERBs" for "rides"."""
    if word.isdigit():
        return "digits"
    if word.endswith(("'s", "s'")):
        return "owner"
    if not word[0].isalnum():
        return word
    ending = next((end for end in ("ing", "ed", "s") if word.endswith(end)), "*")
    forms = (kind + ending * (lemmas[0] != word) for kind, lemmas in _lemmas(word).items())
    return "+".join(sorted(forms))


@functools.cache
def _tagger() -> pycrfsuite.Tagger:
    tagger = pycrfsuite.Tagger()
    tagger.open(str(MODEL))
    return tagger
