"""Finds the noun phrases of an English sentence, and which of them name objects."""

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
# The tags that may stand between two phrases without making the sentence ambiguous.
_LINK = re.compile(r"join|(pronoun ?)?(auxiliary ?)?(verb ?)?(adverb ?)?(preposition ?)*")
_DETERMINERS = Tag.DETERMINER, Tag.NUMBER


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
        """The head noun in the singular."""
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
    """Returns a warning if the sentence is not in Latin script, and so cannot be English."""
    names = (unicodedata.name(letter, "LATIN") for letter in sentence if letter.isalpha())
    return ("Only English is understood.",) * any("LATIN" not in name for name in names)


def find_phrases(sentence: str) -> list[Phrase]:
    """Returns the object phrases of an English sentence, or those marked `[like this]`."""
    return [chunk.phrase for chunk in noun_chunks(sentence) if chunk.is_object]


def noun_chunks(sentence: str) -> list[NounChunk]:
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    if not _MARKED.search(sentence):
        return list(_chunk_tokens(tagger.tag(sentence.encode(errors="replace").decode())))
    found = []
    for mark in _MARKED.finditer(sentence):
        before = strip_brackets(sentence[: mark.start()])
        skips_a_word = bool(mark[1][:1].isspace() and before[-1:].strip())  # As in "a[ dog]".
        first = len((before + "x").split()) - 1 + skips_a_word
        if tokens := [token for token in tagger.tag(mark[1], first) if token.is_word]:
            inner = next(_chunk_tokens(tokens), NounChunk(tokens, tokens[-1], _count(tokens), True))
            found.append(NounChunk(tokens, inner.head, inner.count, True, mark[1].strip()))
    return found


def unambiguous_phrases(sentence: str) -> list[Phrase]:
    """Returns the leading phrases that are so simple that any parser would number them alike."""
    plain, tokens, done = [], tagger.tag(sentence), -1
    for chunk in noun_chunks(sentence):
        first, *_ = chunk.tokens
        between = " ".join(t.tag for t in tokens if done < t.position < first.position)
        described = {t.word for t in chunk.tokens[:-1] if t.tag not in _DETERMINERS} - words.COLOURS
        opens = first.tag in _DETERMINERS or not first.position
        is_simple = opens and not described and chunk.head.word not in words.VIEW
        if not (chunk.marked or (chunk.is_object and is_simple and _LINK.fullmatch(between))):
            break
        plain.append(chunk.phrase)
        done = chunk.head.position
    return plain


def positions_of(label: str, sentence: str) -> list[int]:
    """Returns the positions of the head nouns that match a label, or else of any such word."""
    caption = words.split_words(strip_brackets(sentence).lower())
    name = words.strip_punctuation(label.lower())
    heads = [
        chunk.head.position
        for chunk in noun_chunks(sentence)
        if chunk.is_object
        and name in (caption[chunk.head.position], chunk.noun, chunk.phrase.text.lower())
    ]
    return heads or [position for position, word in enumerate(caption) if word == name]


def _chunk_tokens(tokens: list[Token]) -> Iterator[NounChunk]:
    """Groups tokens into noun phrases. `lead` is the word before a phrase, or before its list."""
    done, group, lead = 0, None, ""
    for start, stop in _chunk_spans(tokens):
        stop = _trim_places(tokens, start, stop)
        run, between = tokens[start:stop], tokens[done:start]
        if not between or any(token.tag != Tag.CONJUNCTION for token in between):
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


def _chunk_spans(tokens: list[Token]) -> Iterator[tuple[int, int]]:
    """Yields each noun phrase's start and stop, by a regular expression over a letter per token."""

    def letter(token: Token) -> str:
        if token.word in words.PERSONS:
            return "H"
        if token.word == "wearing":
            return " "  # What someone wears is no part of their name.
        if token.tag == Tag.NUMBER:
            return "9" if token.word.isdigit() else "N"
        if token.tag == Tag.MODIFIER and token.is_word and tagger.may_be(token.word, "NOUN"):
            return "m"  # A modifier that can end a phrase with no head noun.
        return {Tag.DETERMINER: "D", Tag.MODIFIER: "M", Tag.HEAD: "H"}.get(token.tag, " ")

    letters = "".join(map(letter, tokens))
    for match in re.finditer(r"D*[MmN9]*(?:H+(?:9(?![MmH]))?|m)", letters):
        yield match.span()


def _trim_places(tokens: list[Token], start: int, stop: int) -> int:
    """Returns the stop without trailing place words, as in "white bottle top right"."""
    unplaced = [index for index in range(start, stop) if tokens[index].word not in words.PLACES]
    if unplaced and tokens[unplaced[-1]].tag not in _DETERMINERS:
        noun = tokens[unplaced[-1]].word
        if tagger.may_be(noun, "NOUN") and not tagger.may_be(noun, "ADJ") and "'" not in noun:
            return unplaced[-1] + 1
    return stop


def _singular(token: Token) -> str:
    return words.PLURALS.get(token.word, token.lemma("NOUN"))


def _count(run: list[Token], group: str | None = None) -> int | None:
    """Returns the number of objects that a phrase states, or None if it is left open."""
    *before, head = run
    plural = _singular(head) != head.word
    same_in_plural = head.word in lemminflect.getAllInflections(head.word, "NOUN").get("NNS", ())
    counts = [t.word for t in before if t.tag in _DETERMINERS or t.word in words.MANY]
    numbers = [int(w) if re.fullmatch(r"\d{1,9}", w) else words.NUMBERS.get(w, -1) for w in counts]
    if group:  # A pair of scissors has no singular, and is one thing.
        is_one = group == "pair" and not plural and head.word.endswith("s")
        return 1 if is_one else words.GROUPS[group]
    if words.MANY & set(counts):
        return None
    if before and before[0].word in ("a", "an") and not plural and "dozen" not in counts:
        return 1  # Whatever numbers describe it, as in "a 3 year old boy".
    if counted := [number for number in numbers if number > 1 or number == 0]:
        return counted[0] if plural or same_in_plural or before[-1].tag == Tag.NUMBER else 1
    herd = same_in_plural and not before and tagger.is_plural(head.word)
    return None if (plural or herd) and 1 not in numbers else 1


def _names_object(run: list[Token], lead: str, after_preposition: bool) -> bool:
    """Rejects phrases that are negated, or that name clothes, scenery or the image itself."""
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
