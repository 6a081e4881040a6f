"""Parses a sentence into its objects, their positions, motions and relations, and its action."""

import dataclasses
import re
from collections.abc import Iterator

from omnistvg_jax.language import claims, lexicon, phrases, tagger, words
from omnistvg_jax.language.claims import Claim, Order
from omnistvg_jax.language.grammar import Tag
from omnistvg_jax.language.phrases import NounChunk, Phrase
from omnistvg_jax.language.tagger import Token

_HEADINGS = {"up": "top", "down": "bottom", "away": "back", "toward": "front", "towards": "front"}
_RELATION_NAMES = {
    "": "and",
    "left": "left of",
    "right": "right of",
    "top": "above",
    "bottom": "below",
}
_RELATION_NAMES |= {"front": "in front of", "back": "behind", "far": "far from"}
_SEPARATORS = Tag.CONJUNCTION, Tag.CLAUSE
_ORDER = frozenset({"after", "before", "then", "until", "again", "twice", "finally", "if"})
_SUBJECT_PRONOUNS = {"he": 1, "she": 1, "they": None, "who": 1, "who's": 1}


@dataclasses.dataclass(frozen=True)
class Mention:
    """An object phrase, with all that the sentence says about it."""

    phrase: Phrase
    noun: str  # The head noun in the singular. It is empty for "the one".
    query: str  # That noun with the modifiers that describe its appearance: "black dog".
    description: str  # All the words about it: "the black dog on the left".
    places: tuple[str, ...] = ()  # Values of `words.PLACES`.
    ordinal: int = 1  # Counted from the first of those places.
    motions: tuple[str, ...] = ()  # Values of `words.MOTIONS`, or of `words.PLACES` as headings.
    relation: str = ""  # To the next mention: a value of `words.RELATIONS`, or "with".
    link: str = ""  # The user's words for that relation, such as "next to".
    touches: bool = False  # Whether they say that the two touch, as "on" and "holds" do.
    clothes: tuple[str, ...] = ()
    is_described: bool = False  # Whether any words after its phrase describe it.
    has_alternative: bool = False  # Whether "or" joins it to the next mention.

    @property
    def is_qualified(self) -> bool:
        """Whether the sentence says more than the noun, so that the tracks need ranking."""
        return bool(self.query != self.noun or self.places or self.motions or self.is_described)

    def __str__(self) -> str:
        places = [f"number {self.ordinal} from the"] * (self.ordinal > 1) + list(self.places)
        moves = [f"heading {m}" if m in words.PLACES.values() else m for m in self.motions]
        details = ", ".join(filter(None, [*self.clothes, " ".join(places), *moves]))
        return f'"{self.phrase.text}"' + f" ({details})" * bool(details)


@dataclasses.dataclass(frozen=True)
class ParsedSentence:
    caption: str
    event: str  # The caption without its `unused` words, and those that only ask.
    mentions: tuple[Mention, ...]  # The subject first.
    actions: tuple[str, ...]  # The verbs that a single frame can show.
    unused: tuple[str, ...]  # The words that the zero-shot engine ignores.
    alternatives: tuple[str, ...] = ()  # The event with each verb in turn, if "or" joins verbs.
    corrections: tuple[tuple[str, str], ...] = ()  # Each typo, and the word that was read.
    unknown: tuple[str, ...] = ()  # The other words that the dictionary lacks.
    claims: tuple[Claim, ...] = ()
    order: Order | None = None
    which_time: str = ""  # "First" or "last", in lower case, if only that occurrence is wanted.
    denies_subject: bool = False  # As in "nobody falls".
    verified: bool = False  # Whether the engine checks the claims.

    def is_acted_on(self, index: int) -> bool:
        return any(claim.covers(self.mentions[index].phrase) for claim in self.claims)

    def is_listed(self, index: int) -> bool:
        """Tells whether only "and" or commas join a mention to the subject."""
        return not any(m.relation or m.has_alternative for m in self.mentions[:index])

    def __str__(self) -> str:
        links = ["subject"] + [
            "or" if m.has_alternative else _RELATION_NAMES.get(m.relation, m.relation)
            for m in self.mentions
        ]
        parts = [" ".join(f"{link} {m}" for link, m in zip(links, self.mentions, strict=False))]
        actions = (" or " if self.alternatives else " ").join(self.actions)
        if self.verified:
            parts += [f'"{claim}"' for claim in self.claims]
            parts += [f'in the order "{self.order and self.order.text}"'] * bool(self.order)
            parts += [f"only the {self.which_time} time"] * bool(self.which_time)
        else:
            parts += [f'action "{actions}"'] * bool(actions)
        parts += [f'not used: "{" ".join(self.unused)}"'] * bool(self.unused)
        parts += [f'"{typed}" taken for "{meant}"' for typed, meant in self.corrections]
        parts += [phrases.describe_unknown(self.unknown)] * bool(self.unknown)
        return f"Read as: {'; '.join(parts)}."


def parse_sentence(
    sentence: str, *, subject: bool = False, nouns_only: bool = False, verified: bool = False
) -> ParsedSentence:
    """With `subject`, there is a mention even with no noun, as in "second from the right".

    `verified` is for an engine that checks the claims, and so can use negation and order.
    """
    caption, chunks = phrases.strip_brackets(sentence), phrases.noun_chunks(sentence)
    tagged = phrases.tag_sentence(sentence)
    tokens = [token for token in tagged if token.tag != Tag.REQUEST] or tagged
    ordinal = claims.which_time(tokens) if verified else []
    tokens = [token for token in tokens if token not in ordinal] or tokens
    objects = [chunk for chunk in chunks if chunk.is_object and chunk.count != 0]
    # Marks choose the objects, and `subject` accepts any kind of object for a bare verb.
    may_imply = caption == sentence and not (subject and tokens and tokens[0].tag == Tag.VERB)
    if implied := _implied_person(tokens) if may_imply else None:
        objects.insert(0, implied)
    if nounless := _nounless_subject(tokens, objects, subject):
        objects.insert(0, nounless)
    if verified and caption == sentence:  # In "is not holding a cup", no cup is to be tracked.
        denied = [c for c in claims.find_claims(tokens, chunks, objects) if c.negated]
        objects = [
            chunk
            for chunk in objects
            if not any(c.position < chunk.head.position <= c.last_position for c in denied)
        ]
    unused = [] if nouns_only else list(_unusable_tokens(tokens))
    used = [token for token in tokens if token not in unused]
    starts = [0, *(chunk.tokens[0].position for chunk in objects[1:]), len(caption)]
    mentions = []
    for chunk, start, stop in zip(objects, starts, starts[1:], strict=False):
        segment = [token for token in used if start <= token.position < stop]
        mention = _basic_mention(chunk, "" if chunk is nounless else chunk.noun, nouns_only)
        if not nouns_only:
            # All that follows the subject may describe it, as in "a man who holds a red bag".
            describing = (
                used if chunk is objects[0] and not _ends_in_separator(segment) else segment
            )
            mention = _add_attributes(
                mention, chunk, segment, describing, last=chunk is objects[-1]
            )
            clothes = (c.phrase.text for c in chunks if c.head in segment and _is_clothing(c))
            mention = dataclasses.replace(mention, clothes=tuple(clothes))
        if mention.noun in words.ROLES and not subject:  # A subject may be any person already.
            mention = _as_person(mention)
        mentions.append(mention)
    inside = {token.position for chunk in objects if chunk is not implied for token in chunk.tokens}
    rest = [token for token in used if token.position not in inside and token.is_word]
    actions = [] if nouns_only else list(filter(_is_visible_action, rest))
    unused = rest if nouns_only else unused
    if implied and used[:1] == tokens[:1]:
        used = [implied.head, *used[tokens[0].tag != Tag.VERB :]]
    typed = {tagger.normalize(token.text): token.word for token in tokens}
    claimed = claims.find_claims(tokens, chunks, objects)
    order = claims.find_order(tokens, claimed)
    if verified:
        checked = {word for part in (*claimed, order) for word in str(part and part.text).split()}
        unused = [token for token in unused if token.text not in checked]
    return ParsedSentence(
        caption,
        _join_words(used),
        tuple(mentions),
        _texts(actions),
        _texts(unused),
        alternatives=() if nouns_only else _alternatives(used),
        corrections=tuple((text, word) for text, word in typed.items() if text != word),
        unknown=tuple(word for word in typed.values() if not lexicon.is_known(word)),
        claims=claimed,
        order=order,
        denies_subject=any(token.word in ("nobody", "no", "none") for token in tokens[:1]),
        verified=verified,
        which_time=ordinal[-2].word if ordinal else "",
    )


def _join_words(tokens: list[Token]) -> str:
    return " ".join(token.word for token in tokens if token.is_word)


def _texts(tokens: list[Token]) -> tuple[str, ...]:
    return tuple(token.text for token in tokens)


def _implied_person(tokens: list[Token]) -> NounChunk | None:
    """Returns the person that "she", "who" or a verb with no subject stands for, at that word."""
    if not tokens:
        return None
    first, after = tokens[0], [token.tag for token in tokens[1:2]]
    # In "dancing people" and "parked car", the verb describes the noun.
    describes = after in ([Tag.HEAD], [Tag.MODIFIER]) and first.word.endswith(("ing", "ed"))
    if first.word not in _SUBJECT_PRONOUNS and (first.tag != Tag.VERB or describes):
        return None
    text = first.text if first.word in ("he", "she", "they") else "someone"
    head = Token(text, first.position, Tag.HEAD, "people" if first.word == "they" else "someone")
    return NounChunk([head], head, _SUBJECT_PRONOUNS.get(first.word, 1), True)


def _as_person(mention: Mention) -> Mention:
    """Has the detector look for a person. The role stays in the description, to rank them."""
    adjectives = [word for word in mention.query.split()[:-1] if lexicon.may_be(word, "ADJ")]
    query = " ".join([*adjectives, "person"])
    return dataclasses.replace(mention, noun="person", query=query, is_described=True)


def _alternatives(tokens: list[Token]) -> tuple[str, ...]:
    """Splits "a person sits or lies down" into "a person sits" and "a person lies down"."""
    verbs = [at for at, token in enumerate(tokens) if token.tag == Tag.VERB]
    starts = [at for at in verbs[1:] if tokens[at - 1].word in ("or", ",")]
    if not any(tokens[at - 1].word == "or" for at in starts):
        return ()
    first = verbs[verbs.index(starts[0]) - 1]
    spans = zip([first, *starts], [*(at - 1 for at in starts), len(tokens)], strict=True)
    return tuple(_join_words(tokens[:first] + tokens[start:stop]) for start, stop in spans)


def _nounless_subject(
    tokens: list[Token], objects: list[NounChunk], always: bool
) -> NounChunk | None:
    """Returns a subject with no noun, such as "the one", if it precedes all the objects."""
    first = objects[0].tokens[0].position if objects else len(tokens) + 1
    before = [token for token in tokens if token.position < first] if objects else tokens
    for index, token in enumerate(before):
        if token.word in ("one", "ones") and before[index + 1 : index + 2] != []:
            if before[index + 1].word != "of":
                return NounChunk(
                    before[: index + 1], token, 1 if token.word == "one" else None, True
                )
        elif token.word == "one" and index:
            return NounChunk(before, token, 1, True)
    if always and not objects and tokens:
        return NounChunk(tokens, tokens[0], 1, True)
    return None


def _unusable_tokens(tokens: list[Token]) -> Iterator[Token]:
    """Yields negated words and words of temporal order, which the frozen models cannot use."""
    negated = False
    for index, token in enumerate(tokens):
        negated &= token.tag not in _SEPARATORS
        after = tokens[index + 1 : index + 2]
        stillness = bool(after) and after[0].lemma("VERB") == "move"
        negated |= token.word in words.NEGATIONS and not stillness
        if negated or token.word in _ORDER:
            yield token
        negated &= token.tag != Tag.HEAD


def _basic_mention(chunk: NounChunk, noun: str, with_places: bool) -> Mention:
    """Returns a mention from the phrase alone, without its determiners and numbers."""

    def is_visual(token: Token) -> bool:
        placed = token.word in words.PLACES or token.word in words.ORDINALS
        opens = token.tag in (Tag.DETERMINER, Tag.NUMBER) or token.word in words.MANY
        before = token.position <= chunk.head.position
        return token.is_word and not (before and (opens or (placed and not with_places)))

    kept = (token for token in chunk.tokens if token is chunk.head or is_visual(token))
    query = " ".join(noun if t is chunk.head else t.word for t in kept) if noun else ""
    query = re.sub("^(and|or) ", "", query)  # What is left of "a small or large box".
    return Mention(chunk.phrase, noun, query, query)


def _add_attributes(
    mention: Mention, chunk: NounChunk, segment: list[Token], describing: list[Token], *, last: bool
) -> Mention:
    """Adds places, motions and a relation, from `segment`: the tokens up to the next phrase."""
    tail = [token for token in segment if token.position > chunk.tokens[-1].position]
    relation, link = ("", None) if last or _ends_in_separator(segment) else _relation(tail)
    places: list[str] = []
    linking = tail[tail.index(link) :] if link else tail[-1:] * bool(relation)
    motions, heading = [], False
    for index, token in enumerate(segment):
        before, after = (
            segment[n].word if 0 <= n < len(segment) else "" for n in (index - 1, index + 1)
        )
        if motion := _motion(token):
            motions.append("still" if before in words.NEGATIONS else motion)
            heading = token in tail and token.tag == Tag.VERB and motion != "still"
        elif token is link or (token.word.startswith(("far", "furth")) and after in words.PLACES):
            continue
        elif heading and token.word in _HEADINGS:
            motions.append(_HEADINGS[token.word])
        elif place := words.PLACES.get(token.word):
            # "Walks to the left" is a heading, where "walks on the left" is a place.
            leads = {t.word for t in segment[max(index - 2, 0) : index]}
            heading &= not leads & {"on", "in", "at"}
            if not (heading and "from" in leads):
                (motions if heading else places).append(place)
    ordinals = [words.ORDINALS[token.word] for token in segment if token.word in words.ORDINALS]
    if ordinals and not places:
        places = ["left"]
    # "A dog (brown)" is a brown dog.
    asides = [t.word for t in tail if t.is_aside]
    looks = [word for word in asides if word not in words.PLACES and lexicon.may_be(word, "ADJ")]
    is_adjacent = bool(mention.noun and asides) and tail[0].is_aside and looks == asides
    return dataclasses.replace(
        mention,
        query=" ".join([*looks * is_adjacent, mention.query]),
        has_alternative=not last and [token.word for token in segment[-1:]] == ["or"],
        description=_join_words(describing),
        places=tuple(dict.fromkeys(places)),
        ordinal=ordinals[0] if ordinals else 1,
        motions=tuple(dict.fromkeys(motions)),
        relation=relation,
        link=" ".join(_texts(linking)),
        touches=relation == "with" and _says_contact(tail),
        is_described=any(token.tag not in _SEPARATORS for token in tail),
    )


def _is_clothing(chunk: NounChunk) -> bool:
    return not chunk.is_object and bool(
        {chunk.head.word, chunk.noun} & (words.CLOTHES | words.COLOURS)
    )


def _ends_in_separator(segment: list[Token]) -> bool:
    return bool(segment) and segment[-1].tag in _SEPARATORS


def _relation(tail: list[Token]) -> tuple[str, Token | None]:
    """Reads "next to", "behind" or "left of" at the end of the words that lead to an object."""
    for token in tail[-2:][::-1]:
        # "On the left of the dog" relates, and "on the left with a dog" does not.
        needs = ("of", "to", "from") if token is not tail[-1] else ()
        is_side = token.word in ("left", "right", "top", "front")
        if token.word in words.RELATIONS and (tail[-1].word in needs if needs else not is_side):
            return words.RELATIONS[token.word], token
    return "with", None


def _says_contact(tail: list[Token]) -> bool:
    before, last = ["", "", *(token.lemma("VERB") for token in tail)][-2:]
    return last in words.CONTACTS and before not in words.NO_CONTACT


def _motion(token: Token) -> str | None:
    verb = token.tag == Tag.VERB or (token.tag == Tag.MODIFIER and token.word.endswith("ing"))
    if token.tag in (Tag.ADVERB, Tag.ADJECTIVE) or token.word in ("still", "parked", "stationary"):
        return words.MOTIONS.get(token.word)
    if token.tag == Tag.MODIFIER and words.MOTIONS.get(token.word) in ("fast", "slow"):
        return words.MOTIONS[token.word]
    return words.MOTIONS.get(token.lemma("VERB")) if verb else None


def _is_visible_action(token: Token) -> bool:
    """Tells whether a frame can show the verb. Plain moving and stopping show only in a track."""
    verb = token.lemma("VERB")
    unseen = verb in words.STATES | words.TRAVEL or _motion(token) == "still"
    return token.tag == Tag.VERB and not unseen and token.word not in words.PLACES
