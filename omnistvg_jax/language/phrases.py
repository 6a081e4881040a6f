"""Finds the objects that an English sentence names, from its words' tags."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator

import lemminflect

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import tagger, words
from omnistvg_jax.language.tagger import Tag, Token

_MARKED = re.compile(r"\[([^\[\]]*)\]")
_LINK = re.compile(r"join|(pronoun ?)?(auxiliary ?)?(verb ?)?(adverb ?)?(preposition ?)*")
_OPENERS = Tag.DETERMINER, Tag.NUMBER


@dataclasses.dataclass(frozen=True)
class Phrase:
    """Objects of one kind that a sentence names."""

    text: str
    position: int  # Of the head noun, counting whitespace-separated words from 0.
    count: int | None  # None when the sentence leaves it open.


@dataclasses.dataclass(frozen=True)
class NounChunk:
    """A noun phrase, whether or not it names an object."""

    tokens: list[Token]
    head: Token
    count: int | None
    is_object: bool
    marked: str = ""  # Its text, if that was in brackets.

    @property
    def phrase(self) -> Phrase:
        text = self.marked or " ".join(token.text for token in self.tokens).replace(" ,", ",")
        return Phrase(text, self.head.position, self.count)

    @property
    def noun(self) -> str:
        """Names one such object."""
        word = self.head.word
        return "person" if word in words.PERSONS else _singular(self.head)


def strip_brackets(sentence: str) -> str:
    """Returns the sentence without the brackets that mark its objects."""
    return _MARKED.sub(r"\1", sentence)


def check_sentence(sentence: str) -> None:
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    if re.search("[\ud800-\udfff]", sentence):
        raise UserError("The sentence is not UTF-8 text.")
    if not strip_brackets(sentence).strip():
        raise UserError("The sentence is empty.")


def singular(noun: str) -> str:
    return words.PLURALS.get(noun.lower()) or (*lemminflect.getLemma(noun, "NOUN"), noun)[0]


def language_notes(sentence: str) -> tuple[str, ...]:
    """Another script is the one sure sign of another language."""
    names = (unicodedata.name(letter, "LATIN") for letter in sentence if letter.isalpha())
    return ("Only English is understood.",) * any("LATIN" not in name for name in names)


def find_phrases(sentence: str) -> list[Phrase]:
    """Returns the object phrases of an English sentence, or those marked `[like this]`."""
    return [chunk.phrase for chunk in noun_chunks(sentence) if chunk.is_object]


def noun_chunks(sentence: str) -> list[NounChunk]:
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    if not _MARKED.search(sentence):
        return list(_chunks(tagger.tag(sentence.encode(errors="replace").decode())))
    found = []
    for mark in _MARKED.finditer(sentence):
        before = strip_brackets(sentence[: mark.start()])
        first = (
            len((before + "x").split()) - 1 + bool(mark[1][:1].isspace() and before[-1:].strip())
        )
        if tokens := [token for token in tagger.tag(mark[1], first) if token.word[0].isalnum()]:
            own = next(_chunks(tokens), NounChunk(tokens, tokens[-1], _count(tokens), True))
            found.append(NounChunk(tokens, own.head, own.count, True, mark[1].strip()))
    return found


def unambiguous_phrases(sentence: str) -> list[Phrase]:
    """Returns the first phrases, as far as they are too simple for a finder to count otherwise."""
    plain, tokens, done = [], tagger.tag(sentence), -1
    for chunk in noun_chunks(sentence):
        first, *_ = chunk.tokens
        between = " ".join(t.tag for t in tokens if done < t.position < first.position)
        described = {t.word for t in chunk.tokens[:-1] if t.tag not in _OPENERS} - words.COLOURS
        opens = first.tag in _OPENERS or not first.position
        is_simple = opens and not described and chunk.head.word not in words.VIEW
        if not (chunk.marked or (chunk.is_object and is_simple and _LINK.fullmatch(between))):
            break
        plain.append(chunk.phrase)
        done = chunk.head.position
    return plain


def positions_of(label: str, sentence: str) -> list[int]:
    """Returns the head nouns that a label names or, if none, the words that it equals."""
    said, name = (
        words.split_words(strip_brackets(sentence).lower()),
        words.strip_punctuation(label.lower()),
    )
    heads = [
        chunk.head.position
        for chunk in noun_chunks(sentence)
        if chunk.is_object
        and name in (said[chunk.head.position], chunk.noun, chunk.phrase.text.lower())
    ]
    return heads or [position for position, word in enumerate(said) if word == name]


def _chunks(tokens: list[Token]) -> Iterator[NounChunk]:
    done, group, lead = 0, None, ""
    for start, stop in _extents(tokens):
        stop = _before_places(tokens, start, stop)
        run, between = tokens[start:stop], tokens[done:start]
        if not between or any(token.tag != Tag.JOIN for token in between):  # A list keeps its lead.
            lead = between[-1].word if between else ""
        done, after = stop, tokens[stop].word if stop < len(tokens) else ""
        if run[-1].word in words.GROUPS and after == "of":
            group = run[-1].word
            continue
        named = run
        if len(run) > 2 and run[-1].tag == Tag.NUMBER and tagger.may_be(run[-3].word, "NOUN"):
            named = run[:-2]  # "Player number 10" and "bus route 5" end in a label.
        elif len(run) > 1 and run[-1].tag == Tag.NUMBER:
            named = run[:-1]
        is_object = _names_object(named, lead, bool(between) and between[-1].tag == Tag.PREPOSITION)
        yield NounChunk(run, named[-1], _count(named, group), is_object)
        group = None


def _extents(tokens: list[Token]) -> Iterator[tuple[int, int]]:
    """Yields where each noun phrase starts and stops. One that lacks a head ends in its noun."""

    def letter(token: Token) -> str:
        if token.word in words.PERSONS:
            return "H"
        if token.word == "wearing":
            return " "  # What someone wears is no part of their name.
        if token.tag == Tag.NUMBER:
            return "9" if token.word.isdigit() else "N"
        if (
            token.tag == Tag.MODIFIER
            and token.word[0].isalnum()
            and tagger.may_be(token.word, "NOUN")
        ):
            return "m"
        return {Tag.DETERMINER: "D", Tag.MODIFIER: "M", Tag.HEAD: "H"}.get(token.tag, " ")

    letters = "".join(map(letter, tokens))
    for match in re.finditer(r"D*[MmN9]*(?:H+(?:9(?![MmH]))?|m)", letters):
        yield match.span()


def _before_places(tokens: list[Token], start: int, stop: int) -> int:
    """In "white bottle top right" the phrase stops at the bottle."""
    unplaced = [index for index in range(start, stop) if tokens[index].word not in words.PLACES]
    if unplaced and tokens[unplaced[-1]].tag not in _OPENERS:
        noun = tokens[unplaced[-1]].word
        if tagger.may_be(noun, "NOUN") and not tagger.may_be(noun, "ADJ") and "'" not in noun:
            return unplaced[-1] + 1
    return stop


def _singular(token: Token) -> str:
    return words.PLURALS.get(token.word, token.lemma("NOUN"))


def _count(run: list[Token], group: str | None = None) -> int | None:
    *before, head = run
    plural = _singular(head) != head.word
    unchanged = lemminflect.getAllInflections(head.word, "NOUN").get("NNS", ()).count(head.word)
    said = [token.word for token in before if token.tag in _OPENERS or token.word in words.MANY]
    numbers = [int(w) if re.fullmatch(r"\d{1,9}", w) else words.NUMBERS.get(w, -1) for w in said]
    if group:  # A pair of scissors has no singular, and is one thing.
        own = words.GROUPS[group]
        return 1 if group == "pair" and not plural and head.word.endswith("s") else own
    if words.MANY & set(said) or "many" in said:
        return None
    if before and before[0].word in ("a", "an") and not plural and "dozen" not in said:
        return 1  # Whatever numbers describe it, as in "a 3 year old boy".
    if counted := [number for number in numbers if number > 1 or number == 0]:
        return counted[0] if plural or unchanged or before[-1].tag == Tag.NUMBER else 1
    herd = unchanged and not before and tagger.is_plural(head.word)
    return None if (plural or herd) and 1 not in numbers else 1


def _names_object(run: list[Token], lead: str, after_preposition: bool) -> bool:
    """`lead` is the word before the phrase, or before the list that it is part of."""
    head, opener = run[-1], run[0].word
    if {lead, opener} & words.NEGATIONS or head.word in {*words.NUMBERS, "ones", *words.ORDINALS}:
        return False
    if lead in ("in", "with", "wearing", "wears") and {head.word, _singular(head)} & words.CLOTHES:
        return False
    if head.word in words.COLOURS and lead and run[0].tag != Tag.DETERMINER:
        return False
    if head.word in words.VIEW and (after_preposition or lead in ("facing", "faces")):
        return opener not in ("the", head.word)
    return _singular(head) not in words.SCENERY and head.word not in words.PLACES
