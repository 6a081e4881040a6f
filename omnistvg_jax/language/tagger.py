"""Tags each word of an English sentence with its part, by a small conditional random field."""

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

MODEL = pathlib.Path(__file__).with_name("tagger.crfsuite")  # `teaching.py` writes it.
_PIECE = re.compile(r"\w+(?:['\u2019-]\w+)*(?:(?<=s)['\u2019])?|[,;:.!?()&]")
_LOCK = threading.Lock()  # The tagger holds the sentence that it works on.


class Tag(enum.StrEnum):
    DETERMINER = enum.auto()
    NUMBER = enum.auto()
    MODIFIER = enum.auto()  # Any other word of a noun phrase before its head.
    HEAD = enum.auto()
    PRONOUN = enum.auto()
    VERB = enum.auto()
    AUXILIARY = enum.auto()
    PREPOSITION = enum.auto()
    ADJECTIVE = enum.auto()  # Outside a noun phrase.
    ADVERB = enum.auto()
    JOIN = enum.auto()
    CLAUSE = enum.auto()  # What starts or ends one.


@dataclasses.dataclass(frozen=True)
class Token:
    text: str
    position: int  # Of its whitespace-separated word.
    tag: Tag

    @property
    def word(self) -> str:
        return normal(self.text)

    def lemma(self, kind: str) -> str:
        return lemma(self.word, kind)


def lemma(word: str, kind: str) -> str:
    """Returns its dictionary form as a "NOUN" or a "VERB"."""
    return _lemmas(word).get(kind, (word,))[0]


def may_be(word: str, kind: str) -> bool:
    return kind in _lemmas(word)


def is_plural(word: str) -> bool:
    """It is true of "sheep" as of "dogs"."""
    return word in PLURALS or lemminflect.getInflection(lemma(word, "NOUN"), "NNS")[:1] == (word,)


def normal(text: str) -> str:
    return text.lower().replace("\u2019", "'").replace("&", "and")


def pieces(text: str) -> list[tuple[str, int]]:
    """Returns each word or mark, with the position of its whitespace-separated word."""
    return [(piece, n) for n, word in enumerate(text.split()) for piece in _PIECE.findall(word)]


def tag(text: str, first: int = 0) -> list[Token]:
    """The positions count from `first`."""
    found = pieces(text)
    described = features(said := [normal(piece) for piece, _ in found])
    with _LOCK:
        labels = _tagger().tag(described)
    tags = _agreed(said, [Tag(label.lower()) for label in labels])
    return [
        Token(piece, first + position, own)
        for (piece, position), own in zip(found, tags, strict=True)
    ]


def _agreed(said: list[str], tags: list[Tag]) -> list[Tag]:
    """Overrules the field where grammar forbids a noun."""
    counted, named = False, (Tag.HEAD, Tag.MODIFIER)
    for at in range(1, len(said)):
        word, before = said[at], tags[max(at - 2, 0) : at]
        counted = NUMBERS.get(said[at - 1], 0) > 1 or (counted and before[-1] in named)
        if tags[at] not in named:
            continue
        is_verb = tags[at] == Tag.HEAD and may_be(word, "VERB") and at > 1
        if word in PREPOSITIONS and before[-1] in named:
            tags[at - 1 : at + 1] = Tag.HEAD, Tag.PREPOSITION
        elif is_verb and before == [Tag.VERB, Tag.JOIN]:  # "Skates and jumps".
            tags[at] = Tag.VERB if _kind(word)[-1] == _kind(said[at - 2])[-1] else Tag.HEAD
        elif is_verb and counted and not is_plural(word) and is_plural(said[at - 1]):
            tags[at - 1 : at + 1] = Tag.HEAD, Tag.VERB  # "Three sheep graze".
    return tags


def features(words: Sequence[str], hidden: Container[int] = ()) -> list[list[str]]:
    """Describes each word and its neighbours. Those at `hidden` pass for words never seen."""
    edge, count = ["^"] * 3, len(words)
    count -= words[-1:] == ["."]  # Captions end with a full stop or not, and mean the same.
    said = edge + ["?" if n in hidden else word for n, word in enumerate(words[:count])] + edge * 2
    kinds = edge + [_kind(word) for word in words[:count]] + edge * 2

    # The last article or preposition, as "a" tells that "a brown bear walks" ends in no plural.
    leads = list(itertools.accumulate(said, _lead))

    def describe(at: int) -> list[str]:
        return [
            *(f"w{step}={said[at + step]}" for step in range(-2, 3)),
            *(f"k{step}={kinds[at + step]}" for step in range(-2, 3)),
            *(f"is={kind}" for kind in kinds[at].split("+")),
            *(f"before={kind}" for kind in kinds[at - 1].split("+")),
            *(f"after={kind}" for kind in kinds[at + 1].split("+")),
            *(f"k,k{step}={kinds[at]},{kinds[at + step]}" for step in (-1, 1)),
            *(f"k,w{step}={kinds[at]},{said[at + step]}" for step in (-2, -1, 1)),
            *(f"w,k{step}={said[at]},{kinds[at + step]}" for step in (-1, 1)),
            f"k,lead={kinds[at]},{leads[at - 1]}",
            f"k1,lead={kinds[at + 1]},{leads[at - 1]}",
            f"k-1,k1={kinds[at - 1]},{kinds[at + 1]}",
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


def _lead(before: str, word: str) -> str:
    """The dictionary holds no articles and few prepositions, and those are short."""
    return word if len(word) <= 4 and word != "?" and not _is_listed(word) else before


@functools.lru_cache(2**16)
def _is_listed(word: str) -> bool:
    return bool(lemminflect.getAllLemmas(word).keys() - {"ADV"})


def _kind(word: str) -> str:
    """Returns all that the dictionary lets a word be, as "NOUNs+VERBs" for "rides"."""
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
