"""What dictionaries say about a word: its forms, how common it is, and its spelling."""

import functools
import re
from collections.abc import Sequence

import lemminflect
import spellchecker

from omnistvg_jax.language import words

_LISTED = words.PEOPLE | words.CLOTHES | words.RECENT | words.PLACES.keys()
# Occurrences in the spelling dictionary's corpus. A typo is corrected to a common word only.
_COMMON = 1000
_OTHER_LANGUAGES = {"es": "Spanish", "fr": "French", "de": "German", "it": "Italian"}
_OTHER_LANGUAGES |= {"pt": "Portuguese", "nl": "Dutch"}
_FOREIGN_WORDS = 20_000  # Of each language. Its rarer entries include English words and typos.


def lemma(word: str, part_of_speech: str) -> str:
    """Returns a word's dictionary form as a part of speech, such as "NOUN" or "VERB"."""
    return lemmas(word).get(part_of_speech, (word,))[0]


def may_be(word: str, part_of_speech: str) -> bool:
    return part_of_speech in lemmas(word)


def is_plural(word: str) -> bool:
    """Tells whether a word can be a plural, as "dogs" and "sheep" can."""
    return word in words.PLURALS or lemminflect.getInflection(lemma(word, "NOUN"), "NNS")[:1] == (
        word,
    )


@functools.lru_cache(2**16)
def lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """A word that the dictionary lacks is a noun, unless its ending says otherwise."""
    if known := lemminflect.getAllLemmas(word):
        return known
    if ending := re.fullmatch(r".{3,}(ing|ed|ly)", word):
        return {"ADV" if ending[1] == "ly" else "VERB": (word,)}
    plural = re.fullmatch(r"(.{2,}[^su'])s", word)
    return {"NOUN": (plural[1] if plural else word,)}


def has_forms(word: str) -> bool:
    """Tells whether `lemmas` looks a word up, rather than guesses from its ending."""
    return bool(lemminflect.getAllLemmas(word))


def singular(noun: str) -> str:
    return words.PLURALS.get(noun, lemma(noun, "NOUN"))


def plural(noun: str) -> str:
    return "people" if noun == "person" else (*lemminflect.getInflection(noun, "NNS"), noun)[0]


def is_person(word: str) -> bool:
    return word in words.PERSONS or singular(word) == "person" or singular(word) in words.PEOPLE


@functools.lru_cache(2**16)
def verb_share(word: str) -> float:
    """Estimates how often a word is a verb, by the share of "-ing" among its forms in a corpus.

    It is near 0 for "cones" and "jackets", which a dictionary lists as verbs too.
    """
    if not may_be(word, "VERB") or not may_be(word, "NOUN"):
        return float(may_be(word, "VERB"))
    base = lemma(word, "VERB")
    forms = (base, *(lemminflect.getInflection(base, tag)[0] for tag in ("VBZ", "VBG")))
    counts = [_english()[form] for form in forms]
    return counts[-1] / max(sum(counts), 1)


@functools.lru_cache(2**16)
def is_known(word: str) -> bool:
    """Tells whether a word is English. Numbers and punctuation are."""
    if not word.isalpha():
        stem = re.split(r"[-']", word)[0]
        return stem == word or word in _english() or is_known(stem)
    listed = word in _LISTED or word.removesuffix("s") in _LISTED
    return listed or has_forms(word) or word in _english()


@functools.lru_cache(2**16)
def suggestion(word: str) -> str | None:
    """Returns the common word that is one slip of the fingers from an unknown word."""
    if is_known(word) or not (word.isascii() and word.isalpha()) or not 3 <= len(word) <= 20:
        return None
    english = _english()

    def rank(one: str) -> tuple[bool, bool, bool, int]:
        # Two letters that changed places are the likeliest slip, and then a missing letter.
        return sorted(one) == sorted(word), one in _LISTED, len(one) > len(word), english[one]

    near = (one for one in english.edit_distance_1(word) if english[one] >= _COMMON)
    return max(sorted(near), key=rank, default=None)


def corrected(word: str) -> str:
    """Returns the `suggestion` if it is safe, and otherwise the word."""
    meant = suggestion(word) or word
    signs = sorted(meant) == sorted(word), meant[0] == word[0], min(len(meant), len(word)) > 3
    return meant if sum(signs) >= 2 else word


def other_language(sentence: Sequence[str]) -> str | None:
    """Returns the name of a language that has more of these words than English has."""
    best, most = None, sum(map(is_known, sentence))
    if 4 * most > 3 * len(sentence):
        return None  # Loading the other dictionaries takes seconds.
    for code, name in _OTHER_LANGUAGES.items():
        if (count := sum(word in _common_words(code) for word in sentence)) > most:
            best, most = name, count
    return best


@functools.cache
def _english() -> spellchecker.SpellChecker:
    return spellchecker.SpellChecker("en")


@functools.cache
def _common_words(language: str) -> frozenset[str]:
    counts = spellchecker.SpellChecker(language).word_frequency.dictionary
    return frozenset(sorted(counts, key=counts.__getitem__)[-_FOREIGN_WORDS:])
