"""Finds the noun phrases of an English sentence, and which of them name objects."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

import lemminflect

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import lexicon, tagger, words
from omnistvg_jax.language.grammar import Tag
from omnistvg_jax.language.tagger import Token

_MARKED = re.compile(r"\[([^\[\]]*)\]")
# The tags that may stand between two phrases without making the sentence ambiguous.
_LINK = re.compile(r"join|(pronoun ?)?(auxiliary ?)?(verb ?)?(adverb ?)?(preposition ?)*")
_DETERMINERS = Tag.DETERMINER, Tag.NUMBER
_WHOLE_PEOPLE = frozenset({"person", "man", "woman", "boy", "girl", "guy", "lady"})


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
        return "person" if word in words.PERSONS else lexicon.singular(word)


def strip_brackets(sentence: str) -> str:
    """Returns the sentence without the brackets that mark its objects."""
    return _MARKED.sub(r"\1", sentence)


def tag_sentence(sentence: str) -> list[Token]:
    """Tags a sentence without its marks. If it has any, its spelling is taken as it is."""
    caption = strip_brackets(sentence)
    return tagger.tag(caption, as_typed=caption != sentence)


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


def check_language(sentence: str, *, any_words: bool = False) -> None:
    """Refuses another language and, unless `any_words`, a sentence of mostly unknown words."""
    tokens = [token for token in tag_sentence(sentence) if token.text[0].isalpha()]
    typed = [tagger.normalize(token.text) for token in tokens]
    if 2 * sum(bool(language_notes(word)) for word in typed) > len(typed):
        raise UserError("Only English is understood. Write the sentence in English.")
    if language := lexicon.other_language(typed):
        raise UserError(
            f"Only English is understood, and the sentence seems to be {language}. Write it in "
            "English."
        )
    # Among several unknown words, a likeness to an English one is chance rather than a typo.
    checked = typed if len(typed) > 2 else [token.word for token in tokens]
    unknown = [word for word in checked if not lexicon.is_known(word)]
    has_article = not {"a", "an", "the"}.isdisjoint(typed)  # Then half may be unknown: "a segway".
    is_unknown = bool(unknown) and 2 * len(unknown) >= len(checked) + has_article
    if is_unknown and not (any_words or _MARKED.search(sentence)):
        raise UserError(
            f"The sentence was not understood: {describe_unknown(unknown)}. Write it in English, "
            'or mark the objects to have them taken as typed, as in "[a segway] turns".'
        )


def is_understood(phrase: Phrase) -> bool:
    """Tells whether the dictionary has a phrase's last word, once a typo is corrected."""
    return all(lexicon.is_known(token.word) for token in tagger.tag(phrase.text)[-1:])


def describe_unknown(unknown: Iterable[str]) -> str:
    hints = ((word, lexicon.suggestion(word)) for word in dict.fromkeys(unknown))
    named = (f'"{word}"' + f' (did you mean "{meant}"?)' * bool(meant) for word, meant in hints)
    return f"the dictionary lacks {', '.join(named)}"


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
        if tokens := [
            token for token in tagger.tag(mark[1], first, as_typed=True) if token.is_word
        ]:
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
        if len(run) > 2 and run[-1].tag == Tag.NUMBER and lexicon.may_be(run[-3].word, "NOUN"):
            named = run[:-2]  # "Player number 10" and "bus route 5" end in a label.
        elif len(run) > 1 and run[-1].tag == Tag.NUMBER:
            named = run[:-1]
        is_object = _names_object(named, lead, bool(between) and between[-1].tag == Tag.PREPOSITION)
        dozens = [n + 1 for n, token in enumerate(named[:-1]) if token.word == "dozen"]
        # Like "a pair of", "a dozen" is a count and no part of the name.
        yield NounChunk(run[max(dozens, default=0) :], named[-1], _count(named, group), is_object)
        group = None


def _chunk_spans(tokens: list[Token]) -> Iterator[tuple[int, int]]:
    """Yields each noun phrase's start and stop, by a regular expression over a letter per token."""

    def letter(token: Token) -> str:
        if token.word in words.PERSONS:
            return "H"
        if token.word == "half" and any(other.word == "dozen" for other in tokens):
            return "D"
        if token.word == "wearing":
            return " "  # What someone wears is no part of their name.
        if token.tag == Tag.NUMBER:
            return "9" if token.word.isdigit() else "N"
        if token.tag == Tag.MODIFIER and token.is_word and lexicon.may_be(token.word, "NOUN"):
            return "m"  # A modifier that can end a phrase with no head noun.
        return {Tag.DETERMINER: "D", Tag.MODIFIER: "M", Tag.HEAD: "H"}.get(token.tag, " ")

    letters = "".join(map(letter, tokens))
    for match in re.finditer(r"D*[MmN9]*(?:H+(?:9(?![MmH]))?|m)", letters):
        start, stop = match.span()
        yield from itertools.pairwise([start, *_splits(tokens, start, stop), stop])


def _splits(tokens: list[Token], start: int, stop: int) -> list[int]:
    """Returns where a run of nouns holds two phrases, rather than one compound."""
    if stop - start < 2:
        return []
    first, second, last = tokens[start], tokens[start + 1], tokens[stop - 1]
    if last.word in words.PERSONS and not lexicon.is_person(tokens[stop - 2].word):
        return [stop - 1]  # "The cake everyone looks at".
    is_name = lexicon.may_be(second.word, "NOUN") and not lexicon.may_be(second.word, "ADJ")
    if not start and first.word in _WHOLE_PEOPLE and is_name and lexicon.has_forms(second.word):
        # In keywords such as "man ladder", the person is not a kind of ladder.
        is_thing = not lexicon.is_person(last.word) and _names_object([last], "with", False)
        return [start + 1] * (is_thing and second.tag != Tag.NUMBER)
    # In "near the door children play", the verb needs a subject outside the leading place.
    is_placed = start == 1 and tokens[0].tag == Tag.PREPOSITION and stop - start > 2
    verbs = [t for t in tokens[stop : stop + 1] if t.tag == Tag.VERB and t.lemma("VERB") == t.word]
    is_noun = not lexicon.may_be(tokens[stop - 2].word, "ADJ")
    return [stop - 1] * (is_placed and bool(verbs) and is_noun and lexicon.is_plural(last.word))


def _trim_places(tokens: list[Token], start: int, stop: int) -> int:
    """Returns the stop without trailing place words, as in "white bottle top right"."""
    unplaced = [index for index in range(start, stop) if tokens[index].word not in words.PLACES]
    if unplaced and tokens[unplaced[-1]].tag not in _DETERMINERS:
        noun = tokens[unplaced[-1]].word
        if lexicon.may_be(noun, "NOUN") and not lexicon.may_be(noun, "ADJ") and "'" not in noun:
            return unplaced[-1] + 1
    return stop


def _count(run: list[Token], group: str | None = None) -> int | None:
    """Returns the number of objects that a phrase states, or None if it is left open."""
    *before, head = run
    plural = lexicon.singular(head.word) != head.word
    same_in_plural = head.word in lemminflect.getAllInflections(head.word, "NOUN").get("NNS", ())
    counts = [t.word for t in before if t.tag in _DETERMINERS or t.word in words.MANY]
    numbers = _numbers(counts)
    if group:  # A pair of scissors has no singular, and is one thing.
        is_one = group == "pair" and not plural and head.word.endswith("s")
        return 1 if is_one else words.GROUPS[group]
    if words.MANY & set(counts) or head.word in words.EVERYONE:
        return None
    if (
        before
        and before[0].word in ("a", "an")
        and not (plural or words.MULTIPLIERS.keys() & counts)
    ):
        return 1  # Whatever numbers describe it, as in "a 3 year old boy".
    if counted := [number for number in numbers if number > 1 or number == 0]:
        half = 1 + (before[0].word == "half")
        return counted[0] // half if plural or same_in_plural or before[-1].tag == Tag.NUMBER else 1
    herd = same_in_plural and not before and lexicon.is_plural(head.word)
    return None if (plural or herd) and 1 not in numbers else 1


def _numbers(counts: list[str]) -> list[int]:
    """Returns the numbers among some words, where "two dozen" and "twenty five" are one each."""
    found: list[int] = []
    for word in counts:
        if (value := words.number(word)) is None:
            continue
        if found and word in words.MULTIPLIERS:
            found[-1] *= value
        elif found and word.isalpha() and found[-1] % 10 == 0 and value < found[-1]:
            found[-1] += value
        else:
            found.append(value)
    return found


def _names_object(run: list[Token], lead: str, after_preposition: bool) -> bool:
    """Rejects phrases that are negated, or that name clothes, scenery or the image itself."""
    head, opener = run[-1], run[0].word
    if {lead, opener} & words.NEGATIONS or head.word in {*words.NUMBERS, "ones", *words.ORDINALS}:
        return False
    if (
        lead in ("in", "with", "wearing", "wears")
        and {head.word, lexicon.singular(head.word)} & words.CLOTHES
    ):
        return False
    if head.word in words.COLOURS and lead and run[0].tag != Tag.DETERMINER:
        return False
    if head.word in words.VIEW and (after_preposition or lead in ("facing", "faces")):
        return opener not in ("the", head.word)
    return lexicon.singular(head.word) not in words.SCENERY and head.word not in words.PLACES
