"""The rules of English that a sequence of tags must keep, as costs for the tagger's search.

The tagger learned from captions, and guesses badly at other kinds of sentence. These rules say
which readings are possible, and the tagger chooses among them.
"""

import enum
import functools
import re
from typing import NamedTuple

from omnistvg_jax.language import lexicon, words

# Costs, in the units of the tagger's log probabilities.
_IMPOSSIBLE, _UNGRAMMATICAL, _UNUSUAL = 1000.0, 40.0, 15.0
# Values of `lexicon.verb_share`.
_SELDOM_A_VERB, _MOSTLY_A_VERB = 0.04, 0.08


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
    REQUEST = enum.auto()  # A word that only asks, as in "show me" and "when does".


_NOUNS = frozenset({Tag.MODIFIER, Tag.HEAD})
_CLOSED_CLASSES = {
    "a an the every any my your its our their": {Tag.DETERMINER},
    "each all which whose": {Tag.DETERMINER, Tag.PRONOUN, Tag.ADVERB},
    "who whom he she they we i you me him them it itself himself herself themselves": {Tag.PRONOUN},
    "who's nobody nothing": {Tag.PRONOUN},
    "what that": {Tag.DETERMINER, Tag.PRONOUN, Tag.CLAUSE},
    "when where why how while whether : ;": {Tag.CLAUSE},
    "is are was were do does did has have had": {Tag.AUXILIARY, Tag.VERB},
    "and or ,": {Tag.CONJUNCTION, Tag.MODIFIER},
    " ".join(words.PERSONS): {Tag.HEAD, Tag.PRONOUN},
}
_TAGS_BY_WORD = {word: tags for listed, tags in _CLOSED_CLASSES.items() for word in listed.split()}
_NEED_A_NOUN = frozenset({"a", "an", "the", "every", "my", "your", "its", "our", "their"})
_OBJECT_OPENERS = _NEED_A_NOUN | {"it", "him", "her", "his", "them"}
_BEFORE_GERUND = frozenset({"before", "after", "while", "without", "not"})
_SINGULAR = frozenset({"a", "an", "every", "each", "another"})

# The parts of a request, in their order. Each is optional, and each word ends in a space.
_OPENER = r"(a|an|the|all|any|every|each|some|both|my|this|that|these|those|\w+(one|body)|\d+) "
_COURTESY = (
    "(please|(can|could|would|will|do|did) you|help me|let me|i'm|i am"
    "|(i want|i need|i would like|i'd like)( to)?) (, )?"
)
_COMMAND = (
    "(show|find|give|get|tell) (me|us) |(look|search)(ing)? for |point (out|to) "
    "|(find|locate|detect|identify|highlight|show|track|follow|see|select|count) "
    "(?!(and|of|on|in|at|with|is) )"
    f"|(mark|spot|list|check|display|search|segment|outline) (?={_OPENER}|if |whether )"
)
_FOOTAGE = (
    f"({_OPENER})*((clip|video|moment|scene|footage)s? (of|with|showing|that shows?) "
    "|(clip|video|moment|scene|footage|part|time|frame|shot)s? (where|when|in which) )"
)
_QUESTION = (
    "(when|where|why|if|whether|how (often|long|many times)|how|(at )?what (time|point))('s)? "
    f"|(what|who) (?=(do|does|did|is|are|was|were) {_OPENER})"
)
_AUXILIARY = (
    "(is|are|was|were) there |(?P<be>is|are|was|were|has|have) "
    f"|(?P<do>do|does|did|(can|could|will|would)(?= {_OPENER})) "
)
_REQUEST = re.compile(
    f"({_COURTESY})*({_COMMAND})?({_FOOTAGE})?(?P<asks>{_QUESTION})?({_AUXILIARY})?"
)


class State(NamedTuple):
    """What the rules need to know of the words so far."""

    tag: Tag | None = None  # Of the last word.
    number: str = ""  # "one" or "many", if the open noun phrase began by saying so.
    subject: str = ""  # "one" or "many" from the first head noun, and "done" after its verb.
    ending: str | None = None  # Of the last verb, unless a noun has followed it.
    awaited: frozenset[Tag] = frozenset()  # A question is incomplete without one of these tags.


def split_request(sentence: list[str]) -> tuple[int, State]:
    """Returns how many leading words only ask or command, and the state after them."""
    match = _REQUEST.match(" ".join(sentence))
    assert match  # It may be empty.
    awaited = {Tag.VERB} if match["do"] else set()
    if match["be"] and not match["asks"]:
        awaited = {Tag.VERB, Tag.ADJECTIVE, Tag.ADVERB, Tag.PREPOSITION}
    return len(match[0].split()), State(awaited=frozenset(awaited))


@functools.lru_cache(2**16)
def possible_tags(word: str) -> frozenset[Tag]:
    if word in _TAGS_BY_WORD:
        return frozenset(_TAGS_BY_WORD[word])
    if (words.number(word) or 0) > 1 and word != "both":
        return frozenset({Tag.NUMBER})
    tags = set(Tag) - {Tag.REQUEST}
    if word in words.PREPOSITIONS:
        tags -= {Tag.HEAD, Tag.VERB}
    if lexicon.has_forms(word) and not (
        lexicon.may_be(word, "VERB") or word.endswith(("ing", "ed"))
    ):
        tags -= {Tag.VERB}
    if lexicon.is_person(word):
        tags &= {Tag.VERB, *_NOUNS}
    return frozenset(tags)


def step(state: State, tag: Tag, sentence: list[str], at: int) -> tuple[float, State]:
    """Returns the cost of giving the word at `at` this tag, and the state after it."""
    word, before = sentence[at], sentence[at - 1] if at else ""
    after = sentence[at + 1] if at + 1 < len(sentence) else ""
    cost = _IMPOSSIBLE * (tag not in possible_tags(word))
    is_open = state.tag == Tag.MODIFIER or before in _NEED_A_NOUN
    if is_open and (tag in (Tag.VERB, Tag.AUXILIARY, Tag.PRONOUN) or word in words.PERSONS):
        cost += _UNGRAMMATICAL
    if tag == Tag.VERB:
        cost += _verb_cost(state, before, word, after)
    elif tag in _NOUNS:
        cost += _noun_cost(state, tag, before, word, after) if at else _first_cost(tag, sentence)
    elif state.tag == Tag.MODIFIER and tag in (Tag.CONJUNCTION, Tag.PREPOSITION):
        cost += _UNGRAMMATICAL * (not _may_describe(before))
    following = _advance(state, tag, word)
    return cost + _UNGRAMMATICAL * bool(following.awaited and not after), following


def _verb_cost(state: State, before: str, word: str, after: str) -> float:
    ending = _ending(word)
    if ending in ("ing", "ed") or not lexicon.may_be(word, "NOUN"):
        return 0
    if state.tag == Tag.NUMBER and state.number == "many":
        return _UNGRAMMATICAL  # "3 dogs".
    has_agent = state.tag in (Tag.PRONOUN, Tag.AUXILIARY) or (ending and lexicon.is_person(before))
    if has_agent or state.awaited or before == "to" or after in _OBJECT_OPENERS:
        return 0
    if ending == "s" and state.subject == "many" and not _is_plural(before):
        return _UNUSUAL  # "The people in red dresses".
    is_name = _is_thing(word) or lexicon.is_person(word)  # "Stop signs", "security guards".
    is_thing = state.subject != "done" and not after and is_name
    seldom = lexicon.verb_share(word) < _SELDOM_A_VERB and not (not ending and _is_plural(before))
    is_motion = lexicon.lemma(word, "VERB") in words.MOTIONS and state.tag is not None
    return _UNUSUAL * (((seldom and state.ending is None) or is_thing) and not is_motion)


def _noun_cost(state: State, tag: Tag, before: str, word: str, after: str) -> float:
    if word in ("and", "or", ","):  # Only adjectives are joined inside a noun phrase.
        return _UNGRAMMATICAL * (not _may_describe(before))
    if word in words.PREPOSITIONS and state.tag in _NOUNS:
        return _UNGRAMMATICAL
    if not lexicon.may_be(word, "VERB") or word in words.PLACES:
        return 0
    share, is_plural = lexicon.verb_share(word), _is_plural(word)
    if state.tag == Tag.CONJUNCTION and state.ending == _ending(word):
        return _UNUSUAL * (tag == Tag.HEAD or not after)  # "Skates and jumps".
    if before in _BEFORE_GERUND and word.endswith("ing") and not _is_thing(word):
        return _UNUSUAL * (tag == Tag.HEAD)  # "Falls after smoking".
    if tag != Tag.HEAD:
        return 0
    if state.tag not in _NOUNS:
        return 0
    if is_plural and state.number == "one" and not _may_describe(before):
        return _UNGRAMMATICAL  # "A dog paws at it".
    if not lexicon.is_plural(word) and state.number == "many" and lexicon.is_plural(before):
        return _UNGRAMMATICAL  # "Three sheep graze".
    # "Dogs bark" and "a girl waves" agree as subject and verb, unlike "a sports ball".
    agrees = lexicon.is_person(before) if _ending(word) else _is_plural(before) and not state.number
    return _UNUSUAL * (agrees and share > _MOSTLY_A_VERB and not _is_thing(word))


def _first_cost(tag: Tag, sentence: list[str]) -> float:
    """Prefers a verb in "fall" and "lie on the floor", but not in "bowl on the left"."""
    word, *rest = sentence
    is_thing = _is_thing(word) or lexicon.is_person(word) or word in words.PLACES
    is_placed = bool(words.PLACES.keys() & rest[1:3])
    is_bare = not rest or rest[0] in _NEED_A_NOUN or (rest[0] in words.PARTICLES and not is_placed)
    is_verb = is_bare and lexicon.verb_share(word) > _MOSTLY_A_VERB and not is_thing
    return _UNUSUAL * (tag in _NOUNS and is_verb)


def _advance(state: State, tag: Tag, word: str) -> State:
    number, subject, ending = "", state.subject, state.ending
    if tag == Tag.NUMBER and state.tag != Tag.HEAD and word != "one":
        number = "many" if state.number != "one" or word in words.MULTIPLIERS else ""
    elif word in _SINGULAR:
        number = "one"
    elif tag in _NOUNS and word not in words.MANY and "'" not in word:
        number = state.number
    if tag == Tag.HEAD:
        subject, ending = subject or ("many" if _is_plural(word) else "one"), None
    elif tag == Tag.VERB:
        subject, ending = "done", _ending(word)
    elif tag in (Tag.AUXILIARY, Tag.PRONOUN, Tag.CLAUSE) or (
        word in _SINGULAR and subject == "many"
    ):
        subject = "done"
    awaited = frozenset() if tag in state.awaited and state.tag else state.awaited
    return State(tag, number, subject, ending, awaited)


def _ending(word: str) -> str:
    if lexicon.lemma(word, "VERB") == word and not word.endswith("ing"):
        return ""
    return next((end for end in ("ing", "s") if word.endswith(end)), "ed")


def _is_thing(word: str) -> bool:
    return not {word, lexicon.singular(word)}.isdisjoint(words.THINGS | words.CLOTHES)


def _is_plural(word: str) -> bool:
    return lexicon.singular(word) != word


def _may_describe(word: str) -> bool:
    """Tells whether a word can be an adjective, or stand between two of them."""
    is_adjective = lexicon.may_be(word, "ADJ") or word in words.COLOURS or word in words.PLACES
    return is_adjective or word.endswith("ed") or not word.isalpha()
