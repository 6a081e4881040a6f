"""Splits a sentence into claims, each of which a yes-or-no question about one object can check."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import lemminflect

from omnistvg_jax.language import lexicon, words
from omnistvg_jax.language.grammar import Tag
from omnistvg_jax.language.phrases import NounChunk, Phrase
from omnistvg_jax.language.tagger import Token

_LINKS = "before", "after", "then", "while", "until"
_DENIALS = "not", "never", "isn't", "aren't", "doesn't", "don't", "didn't", "wasn't", "without"
_WEARS = "in", "with", "without", "wearing", "wears", "wear", "wore", "has", "have", "no"
# No image shows these verbs. A track's motion checks "stay" and "move".
_UNSEEN = words.STATES | {"start", "begin", "continue", "try", "proceed", "see", "stay", "move"}
_PARTICLES = "up", "down", "over", "off", "out", "away", "on"
_BETWEEN = Tag.AUXILIARY, Tag.ADVERB, Tag.PRONOUN  # These may separate a verb from its subject.


@dataclasses.dataclass(frozen=True)
class Claim:
    """Something that the sentence says, or denies, of one object."""

    kind: Literal["colour", "worn", "action"]
    mention: int  # The index of the object's phrase.
    text: str  # The user's own words.
    # Each completes "the object is ...". The claim needs one of them to be true.
    predicates: tuple[str, ...]
    negated: bool = False
    position: int = 0  # Of its first word.
    last_position: int = 0  # That of an action's last word, which may end the verb's object.
    at_no_time: bool = False  # "Does not fall" denies it throughout, and "is not running" for now.

    def covers(self, phrase: Phrase) -> bool:
        """Tells whether an object is part of this action, as "a bike" is in "rides a bike"."""
        return self.position < phrase.position <= self.last_position

    def __str__(self) -> str:
        return "not " * self.negated + " or ".join(self.predicates)


@dataclasses.dataclass(frozen=True)
class Order:
    """Two actions in time: "A before B", "A after B", "A then B" or "A while B"."""

    link: str
    main: Claim
    other: Claim

    @property
    def sequence(self) -> tuple[Claim, Claim]:
        """The earlier action, and the later one."""
        return (self.other, self.main) if self.link == "after" else (self.main, self.other)

    @property
    def text(self) -> str:
        return f"{self.main.text} {self.link} {self.other.text}"


def find_claims(
    tokens: list[Token], chunks: Sequence[NounChunk], objects: Sequence[NounChunk]
) -> tuple[Claim, ...]:
    """`objects` are the `chunks` that get tubes, with any subject that is only implied."""
    if not objects:
        return ()
    found = *_colours(objects), *_stated_colours(tokens, objects)
    found += *_worn(tokens, chunks, objects), *_actions(tokens, objects)
    return tuple(sorted(found, key=lambda claim: claim.position))


def find_order(tokens: list[Token], claims: Sequence[Claim]) -> Order | None:
    """Returns the first word of order that relates two actions, with those actions."""
    actions = [claim for claim in claims if claim.kind == "action"]
    for token in (token for token in tokens if token.word in _LINKS):
        link = "before" if token.word == "until" else token.word
        earlier = [claim for claim in actions if claim.position < token.position]
        later = [claim for claim in actions if claim.position > token.position]
        if earlier and later:
            return Order(link, earlier[-1], later[0])
        if len(later) > 1 and link != "then":  # "After drinking, he falls".
            return Order(link, later[1], later[0])
    return None


def which_time(tokens: list[Token]) -> list[Token]:
    """Returns the words of "for the first time" or of "the last time", or none."""
    for at, (ordinal, noun) in enumerate(itertools.pairwise(tokens)):
        if ordinal.word in ("first", "last") and noun.word == "time":
            lead = itertools.takewhile(lambda t: t.word in ("for", "the"), tokens[:at][::-1])
            return [*list(lead)[::-1], ordinal, noun]
    return []


def _colours(objects: Sequence[NounChunk]) -> Iterator[Claim]:
    for index, chunk in enumerate(objects):
        before = (
            chunk.tokens[: chunk.tokens.index(chunk.head)] if chunk.head in chunk.tokens else []
        )
        named = [token for token in before if token.word in words.COLOURS]
        if not named or any(token.word in ("hair", "haired", "shirted") for token in before):
            continue
        rest = before[before.index(named[0]) : before.index(named[-1]) + 2]
        if rest[-1].word in words.CLOTHES:  # "Red shirt guy".
            yield Claim("worn", index, _text(rest), (f"wearing {_garment(rest)}",))
        elif not lexicon.is_person(chunk.noun):  # A person's colour is ambiguous.
            joint = " or " if any(token.word == "or" for token in rest) else " and "
            predicates = joint.join(token.word for token in named).split(" or ")
            yield Claim("colour", index, chunk.phrase.text, tuple(predicates))


def _stated_colours(tokens: list[Token], objects: Sequence[NounChunk]) -> Iterator[Claim]:
    """Yields the colours of "the car is not red" and of "a dog (brown)"."""
    for index, chunk in enumerate(objects):
        after = [t for t in tokens if t.position > chunk.tokens[-1].position and t.is_word]
        lead = list(itertools.takewhile(_leads_to_verb, after))
        colour, *rest = [*after[len(lead) :], chunk.head]
        ends = len(rest) < 2 or rest[0].tag not in (Tag.MODIFIER, Tag.HEAD)
        if colour.word in words.COLOURS and ends and not lexicon.is_person(chunk.noun):
            denials = [token for token in lead if token.word in _DENIALS]
            text = _text([*denials, colour])
            yield Claim("colour", index, text, (colour.word,), bool(denials), colour.position)


def _worn(
    tokens: list[Token], chunks: Sequence[NounChunk], objects: Sequence[NounChunk]
) -> Iterator[Claim]:
    """Yields what is worn, and what an object is said to be without."""
    lead: list[Token] = []
    for chunk in chunks:
        if chunk in objects or chunk.tokens[0] not in tokens:
            continue
        at = tokens.index(chunk.tokens[0])
        if at and tokens[at - 1].word != "and":
            lead = tokens[max(at - 3, 0) : at]
        has_no = chunk.tokens[0].word == "no"
        owners = [n for n, one in enumerate(objects) if one.head.position < chunk.head.position]
        if not (owners and lead and lead[-1].word in _WEARS):
            continue
        people = [n for n in owners if lexicon.is_person(objects[n].noun)]
        negated = has_no or any(token.word in (*_DENIALS, "no") for token in lead[-2:])
        text = _text([*(t for t in lead[-2:-1] if t.word in _DENIALS), lead[-1], *chunk.tokens])
        thing = _garment(chunk.tokens[has_no:])
        if chunk.head.word == "hair":
            predicate = f"someone with {thing}"
        elif {chunk.head.word, chunk.noun} & (words.CLOTHES | words.COLOURS) and people:
            predicate = f"wearing {thing}"
        elif negated:
            predicate = f"{'holding or wearing' if people else 'shown with'} {thing}"
        else:
            continue
        owner = (people or owners)[-1]
        yield Claim("worn", owner, text, (predicate,), negated, chunk.head.position)


def _garment(tokens: Sequence[Token]) -> str:
    """Returns "a red hat" for "the red hat" or "red hat", and "black jeans" as it is."""
    named, head = [t.word for t in tokens if t.tag != Tag.DETERMINER and t.is_word], tokens[-1].word
    is_mass = head in {"hair", "clothing", "clothes", *words.COLOURS} or head.endswith("s")
    return " ".join(["a"] * (not is_mass or head == "dress") + named)


def _actions(tokens: list[Token], objects: Sequence[NounChunk]) -> Iterator[Claim]:
    found: list[Claim] = []
    verbs = [at for at, token in enumerate(tokens) if token.tag == Tag.VERB]
    owner = 0
    for at, stop in zip(verbs, [*verbs[1:], len(tokens)], strict=False):
        verb, before = tokens[at], tokens[:at]
        lead = list(itertools.takewhile(_leads_to_verb, before[::-1]))
        owner = _owner(before[: at - len(lead)], lead, objects, owner)
        denials = [token for token in lead if token.word in _DENIALS]
        is_purpose = found and before and before[-1].word == "to"
        rest = _complement(tokens[at + 1 : stop])
        # Without an object, "turns" is a motion, and "left" and "close" are places.
        needs_object = verb.lemma("VERB") == "turn" or verb.word in words.PLACES
        has_object = any(token.tag == Tag.HEAD for token in rest) and rest[0].word != "of"
        if verb.lemma("VERB") in _UNSEEN or is_purpose or (needs_object and not has_object):
            continue
        is_direct = bool(rest) and rest[0].tag in (Tag.DETERMINER, Tag.MODIFIER, Tag.HEAD)
        only_moves = verb.lemma("VERB") in ("roll", "slide", "drive") and not is_direct
        if only_moves and not (lexicon.is_person(objects[owner].noun) or denials):
            continue
        if any(rest[:1] == one.tokens[:1] for one in objects[:1]):  # "Dancing people".
            rest = []
        is_passive = verb.word in _forms(verb, "VBN") and (
            _text(rest[:1]) == "by" or any(token.lemma("AUX") == "be" for token in lead)
        )
        participle = verb.word if is_passive else _forms(verb, "VBG")[0]
        predicate = " ".join([participle, *(token.word for token in rest if token.is_word)])
        text = _text([*denials, verb, *rest])
        if found and before[-1].word == "or":
            last = found.pop()
            both: dict[str, Any] = {
                "text": f"{last.text} or {text}",
                "predicates": (*last.predicates, predicate),
            }
            both["last_position"] = (verb, *rest)[-1].position
            found.append(dataclasses.replace(last, **both))
        else:
            ends = verb.position, (verb, *rest)[-1].position
            never = bool(denials) and (verb.word != participle or denials[0].word == "without")
            found.append(Claim("action", owner, text, (predicate,), bool(denials), *ends, never))
    yield from found


def _leads_to_verb(token: Token) -> bool:
    return token.tag in _BETWEEN or token.word in (*_DENIALS, "that", "which")


def _owner(before: list[Token], lead: list[Token], objects: Sequence[NounChunk], last: int) -> int:
    """Returns the object that a verb is about. `before` ends where the verb's `lead` begins."""
    for index, chunk in enumerate(objects):
        if before and before[-1] == chunk.tokens[-1]:
            opener = before[: -len(chunk.tokens)][-1:]
            opens_clause = not opener or opener[0].tag in (Tag.CONJUNCTION, Tag.CLAUSE)
            opens_clause = opens_clause or opener[0].word in _LINKS
            is_relative = any(token.word in ("who", "that", "which") for token in lead)
            is_modified = lexicon.is_person(chunk.noun) and not lead
            return index if opens_clause or is_relative or is_modified else 0
    return last if before and before[-1].tag == Tag.CONJUNCTION else 0


def _complement(tokens: list[Token]) -> list[Token]:
    """Returns the words that go with a verb, without those about the place in the frame."""

    def belongs(token: Token) -> bool:
        ends = token.word in (*_LINKS, *_DENIALS, "who", "that", "which", "again", "twice", "no")
        is_place = token.word in words.PLACES and token.tag != Tag.MODIFIER
        return not (ends or is_place or token.tag in (Tag.CONJUNCTION, Tag.CLAUSE))

    kept = list(itertools.takewhile(belongs, tokens))
    while kept and kept[-1].tag not in (Tag.HEAD, Tag.PRONOUN, Tag.ADVERB, Tag.ADJECTIVE):
        if kept[-1].word in _PARTICLES and (len(kept) == len(tokens) or kept[-1].word != "on"):
            break
        kept.pop()
    return kept


def _forms(verb: Token, form: str) -> tuple[str, ...]:
    return lemminflect.getInflection(verb.lemma("VERB"), form) or (verb.word,)


def _text(tokens: Sequence[Token]) -> str:
    return " ".join(token.text for token in tokens)
