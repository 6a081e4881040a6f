"""Finds the objects that an English sentence names, with a dictionary and a little grammar."""

import dataclasses
import functools
import re

import lemminflect

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import words

_MARKED = re.compile(r"\[([^\[\]]*)\]")
_TOKEN = re.compile(r"\w+(?:['\u2019-]\w+)*|[,;:.!?()]")
_BREAKS = words.PREPOSITIONS | words.CLAUSE_STARTS | words.JOINS | words.RELATIVES
_BREAKS |= words.AUXILIARIES | words.PRONOUNS | words.ADVERBS | set(",;:.!?()")


@dataclasses.dataclass(frozen=True)
class Phrase:
    """Objects of one kind that a sentence names."""

    text: str
    position: int  # Of the head noun, counting whitespace-separated words from 0.
    count: int | None  # None when the sentence leaves it open.
    _query: str = dataclasses.field(default="", repr=False, compare=False)  # One such object.


@dataclasses.dataclass(frozen=True)
class _Token:
    text: str
    position: int

    @functools.cached_property
    def word(self) -> str:
        return self.text.lower().replace("\u2019", "'")

    @functools.cached_property
    def lemmas(self) -> dict[str, tuple[str, ...]]:
        """A word that the dictionary lacks is a noun, unless its ending says otherwise."""
        if known := lemminflect.getAllLemmas(self.word):
            return known
        kind = {"ing": "VERB", "ed": "VERB", "ly": "ADV"}.get(
            re.sub(r".{3,}(ing|ed|ly)$", r"\1", self.word)
        )
        plural = re.fullmatch(r"(.{2,}[^su'])s", self.word)
        return {kind: ("",)} if kind else {"NOUN": (plural[1] if plural else self.word,)}

    @property
    def singular(self) -> str:
        return words.PLURALS.get(self.word, self.lemmas.get("NOUN", (self.word,))[0])

    @property
    def plural(self) -> bool:
        return self.singular != self.word

    @property
    def number(self) -> int | None:
        return (
            int(self.word) if re.fullmatch(r"\d{1,9}", self.word) else words.NUMBERS.get(self.word)
        )

    @property
    def opens(self) -> bool:
        return self.word in words.DETERMINERS or self.number is not None

    @property
    def noun(self) -> bool:
        return "NOUN" in self.lemmas

    @property
    def verb(self) -> bool:
        return "VERB" in self.lemmas

    @property
    def participle(self) -> bool:
        return (
            self.verb and self.word.endswith(("ing", "ed")) and self.word not in self.lemmas["VERB"]
        )


def unmarked(sentence: str) -> str:
    """Returns the sentence without the brackets that mark its objects."""
    return _MARKED.sub(r"\1", sentence)


def check_sentence(sentence: str) -> None:
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    if re.search("[\ud800-\udfff]", sentence):
        raise UserError("The sentence is not UTF-8 text.")
    if not unmarked(sentence).strip():
        raise UserError("The sentence is empty.")


def find_phrases(sentence: str) -> list[Phrase]:
    """Returns the object phrases of an English sentence, or those marked `[like this]`."""
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    if not _MARKED.search(sentence):
        return _chunks(_tokens(sentence))
    phrases = []
    for mark in _MARKED.finditer(sentence):
        before = unmarked(sentence[: mark.start()])
        first = (
            len((before + "x").split()) - 1 + bool(mark[1][:1].isspace() and before[-1:].strip())
        )
        if tokens := [token for token in _tokens(mark[1], first) if token.word[0].isalnum()]:
            phrases.append(_marked(mark[1].strip(), tokens))
    return phrases


def kinds(sentence: str) -> dict[str, list[Phrase]]:
    """Groups the phrases by what to look for: "a dog chases another dog" is one search for two."""
    found: dict[str, list[Phrase]] = {}
    for phrase in find_phrases(sentence):
        if phrase.count != 0:
            found.setdefault(phrase._query, []).append(phrase)
    return found


def positions_of(label: str, sentence: str) -> list[int]:
    """Returns the head nouns that a label names or, if none, the words that it equals."""
    said, name = words.bare_words(unmarked(sentence).lower()), words.bare(label.lower())
    heads = [
        phrase.position
        for phrase in find_phrases(sentence)
        if name in (said[phrase.position], phrase._query.split()[-1], phrase.text.lower())
    ]
    return heads or [position for position, word in enumerate(said) if word == name]


def _tokens(text: str, first: int = 0) -> list[_Token]:
    return [
        _Token(piece, position)
        for position, word in enumerate(text.split(), first)
        for piece in _TOKEN.findall(word)
    ]


def _marked(text: str, tokens: list[_Token]) -> Phrase:
    """The detector is asked for all the marked words, as in "man in a red shirt"."""
    found = next(iter(_chunks(tokens, scenery=True)), None) or _phrase(tokens)
    rest = [token.word for token in tokens if token.position > found.position]
    return Phrase(text, found.position, found.count, " ".join([found._query, *rest]))


def _phrase(tokens: list[_Token], count: int | None = None, grouped: bool = False) -> Phrase:
    head = tokens[-1]
    numbers = [token.number for token in tokens[:-1] if token.number is not None]
    several = head.plural or grouped or (len(tokens) == 1 and head.word in words.UNCHANGED_PLURALS)
    if numbers and not (numbers[-1] == 1 and tokens[min(1, len(tokens) - 1)].word == "few"):
        count = numbers[-1]
    elif not several and not {"some", "several", "many"} & {token.word for token in tokens}:
        count = 1
    described = [t.word for t in tokens[:-1] if not t.opens and t.word[0].isalnum()]
    noun = "person" if head.word in words.PERSONS else head.singular
    text = " ".join(token.text for token in tokens).replace(" ,", ",")
    return Phrase(text, head.position, count, " ".join([*described, noun]))


def _chunks(tokens: list[_Token], *, scenery: bool = False) -> list[Phrase]:
    """Walks through the sentence, keeping in mind whether a verb is due."""
    phrases: list[Phrase] = []
    index, verb_seen, subject, group = 0, False, False, None
    while index < len(tokens):
        token, before = tokens[index], tokens[index - 1].word if index else ""
        if token.word in _BREAKS:
            verb_seen |= token.word in words.AUXILIARIES
            subject |= token.word in words.PRONOUNS
            if token.word in words.CLAUSE_STARTS or token.word in ".;!?":
                verb_seen = subject = False
            index += 1
        elif _is_verb(tokens, index, verb_seen, subject):
            verb_seen, index = True, index + 1
        else:
            joined = before in words.JOINS or before == ","
            end = _end(tokens, index, verb_due=not verb_seen or joined)
            chunk, index = tokens[index:end], end
            head, after = chunk[-1], tokens[end].word if end < len(tokens) else ""
            if head.word in words.GROUPS and after == "of":
                group = head
            elif _names_object(chunk, before, scenery):
                phrases.append(
                    _phrase(chunk, words.GROUPS[group.word] if group else None, bool(group))
                )
                subject, group = True, None
    return phrases


def _is_verb(tokens: list[_Token], index: int, verb_seen: bool, subject: bool) -> bool:
    """Tells whether a word that could also start a phrase is a verb here."""
    token, before = tokens[index], tokens[index - 1].word if index else ""
    if token.opens or not token.verb:
        return False
    if index + 1 < len(tokens) and tokens[index + 1].opens:
        return before not in words.PREPOSITIONS - {"to"} or token.participle
    if before in words.JOINS or before == ",":
        verbs = [t for t in tokens[: index - 1] if t.verb and t.word not in _BREAKS]
        listed = index > 1 and tokens[index - 2].noun and not any(t.opens for t in tokens[:index])
        return verb_seen and bool(verbs) and not (listed and token.noun and not token.participle)
    if before == "to":
        return not token.plural and "ADJ" not in token.lemmas
    if before in words.PREPOSITIONS:
        return token.participle
    if before in words.AUXILIARIES:
        return token.participle or not token.noun
    if before in words.RELATIVES or before in words.PRONOUNS - {"there"}:
        return True
    return token.participle or not token.noun or (subject and not verb_seen)


def _end(tokens: list[_Token], start: int, *, verb_due: bool) -> int:
    """Returns the index after the phrase that starts at `start`."""
    end = start + 1
    while end < len(tokens):
        last, token = tokens[end - 1], tokens[end]
        following = tokens[end + 1] if end + 1 < len(tokens) else None
        ahead = following is not None and following.word not in _BREAKS and not following.opens
        describes = last.opens or last.word.endswith("'s") or not last.noun
        adjective = "ADJ" in last.lemmas and not last.plural
        if token.word in ("and", ",") and adjective and ahead and following:
            if (
                "ADJ" not in following.lemmas
                or tokens[start - 1].word == "in" == tokens[end - 2].word
            ):
                break
        elif (
            (token.word in _BREAKS and not (last.opens and token.word == "can"))
            or (token.opens and not last.opens)
            or (not describes and _ends_phrase(tokens[start:end], token, following, verb_due))
        ):
            break
        end += 1
    return end


def _ends_phrase(chunk: list[_Token], token: _Token, after: _Token | None, verb_due: bool) -> bool:
    """The last word of `chunk` could be the head. Is `token` beyond it, or a later head?"""
    last = chunk[-1]
    follows = after is not None and after.word not in _BREAKS and not after.opens
    counted = any((t.number or 0) > 1 or t.word in ("several", "many", "few") for t in chunk)
    single = not counted and any(t.number == 1 for t in chunk)
    if "ADJ" in last.lemmas and not last.plural and not token.participle:
        # "A brown bear" goes on, but "an adult walks" does not.
        clothed = len(chunk) == 1 and last.word in words.CLOTHES and verb_due and after is not None
        return token.verb and token.plural and (single or (clothed and not follows))
    if token.participle or (last.plural and not single):
        return True
    if not token.noun:
        return not (follows and "ADJ" in token.lemmas)
    if not token.verb:
        return "ADV" in token.lemmas
    if counted:
        return last.word in words.UNCHANGED_PLURALS
    if token.word not in token.lemmas["VERB"]:  # "Rides" or "saw".
        plain_verb = follows and after and after.verb and not after.noun and not after.participle
        auxiliary = after is not None and after.word in ("are", "were")
        return single or (verb_due and not plain_verb and not auxiliary)
    return "ADV" in token.lemmas or (after is not None and after.opens and verb_due)


def _names_object(chunk: list[_Token], before: str, scenery: bool) -> bool:
    head = chunk[-1]
    if head.opens or chunk[0].word == "no":
        return False
    if scenery:
        return True
    worn = before in ("in", "wearing", "wears") and {head.word, head.singular} & words.CLOTHES
    predicate = (
        len(chunk) == 1 and {"ADJ", "ADV"} & head.lemmas.keys() and not head.plural and before
    )
    named = head.noun or chunk[0].opens
    return named and not (worn or predicate or head.singular in words.SCENERY)
