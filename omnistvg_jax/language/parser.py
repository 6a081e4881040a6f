"""What a sentence says of each of its objects, and whether it names an action."""

import dataclasses
from collections.abc import Iterator

from omnistvg_jax.language import phrases, tagger, words
from omnistvg_jax.language.phrases import NounChunk, Phrase
from omnistvg_jax.language.tagger import Tag, Token

# What "the one on the left" may be.
ANYTHING = "person", "animal", "vehicle", "object"
_HEADINGS = {"up": "top", "down": "bottom", "away": "back", "toward": "front", "towards": "front"}
_LINKS = {"": "and", "left": "left of", "right": "right of", "top": "above", "bottom": "below"}
_LINKS |= {"front": "in front of", "back": "behind", "far": "far from"}
_TIMES = frozenset({"after", "before", "then", "until", "again", "twice", "finally", "if", "or"})


@dataclasses.dataclass(frozen=True)
class Mention:
    """A phrase, with all that is said of it."""

    phrase: Phrase
    noun: str  # Empty for "the one".
    query: str  # One such object, by its looks alone: "black dog".
    description: str
    places: tuple[str, ...] = ()  # Of `words.PLACES`.
    ordinal: int = 1  # Counted from the first of those places.
    motions: tuple[str, ...] = ()  # Of `words.MOTIONS`.
    relation: str = ""  # To the next mention: one of `words.RELATIONS`, or just "with".
    worn: tuple[str, ...] = ()
    is_described: bool = False  # By words after its phrase.

    @property
    def is_qualified(self) -> bool:
        """Tells whether its noun alone would leave out something that tells it from its like."""
        return bool(self.query != self.noun or self.places or self.motions or self.is_described)

    def __str__(self) -> str:
        places = [f"number {self.ordinal} from the"] * (self.ordinal > 1) + list(self.places)
        moves = [f"heading {m}" if m in words.PLACES.values() else m for m in self.motions]
        said = ", ".join(filter(None, [*self.worn, " ".join(places), *moves]))
        return f'"{self.phrase.text}"' + f" ({said})" * bool(said)


@dataclasses.dataclass(frozen=True)
class ParsedSentence:
    caption: str
    event: str  # All the words that are used.
    mentions: tuple[Mention, ...]  # The subject first.
    actions: tuple[str, ...]  # The verbs that a picture may show, as the sentence has them.
    unused: tuple[str, ...]

    def __str__(self) -> str:
        links = [
            "subject",
            *(_LINKS.get(mention.relation, mention.relation) for mention in self.mentions),
        ]
        parts = [" ".join(f"{link} {m}" for link, m in zip(links, self.mentions, strict=False))]
        parts += [f'action "{" ".join(self.actions)}"'] * bool(self.actions)
        parts += [f'not used: "{" ".join(self.unused)}"'] * bool(self.unused)
        return f"Read as: {'; '.join(parts)}."


def parse_sentence(
    sentence: str, *, subject: bool = False, nouns_only: bool = False
) -> ParsedSentence:
    """With `subject` there is always one, even in "left" or "the second from the right"."""
    caption, chunks = phrases.strip_brackets(sentence), phrases.noun_chunks(sentence)
    tokens = tagger.tag(caption)
    objects = [chunk for chunk in chunks if chunk.is_object and chunk.count != 0]
    if unnamed := _unnamed(tokens, objects, subject):
        objects.insert(0, unnamed)
    unused = [] if nouns_only else list(_unused(tokens))
    used = [token for token in tokens if token not in unused]
    starts = [0, *(chunk.tokens[0].position for chunk in objects[1:]), len(caption)]
    mentions = []
    for chunk, start, stop in zip(objects, starts, starts[1:], strict=False):
        own = [token for token in used if start <= token.position < stop]
        mention = _plain(chunk, "" if chunk is unnamed else chunk.noun, nouns_only)
        if not nouns_only:
            # All that follows the subject may describe it, as in "a man who holds a red bag".
            said = used if chunk is objects[0] and not _is_listed(own) else own
            mention = _qualified(mention, chunk, own, said, last=chunk is objects[-1])
            worn = (c.phrase.text for c in chunks if c.head in own and _is_worn(c))
            mention = dataclasses.replace(mention, worn=tuple(worn))
        mentions.append(mention)
    inside = {token.position for chunk in objects for token in chunk.tokens}
    rest = [token for token in used if token.position not in inside and token.word[0].isalnum()]
    actions = [] if nouns_only else list(filter(_is_seen, rest))
    unused = rest if nouns_only else unused
    return ParsedSentence(caption, _joined(used), tuple(mentions), _texts(actions), _texts(unused))


def _joined(tokens: list[Token]) -> str:
    return " ".join(token.word for token in tokens if token.word[0].isalnum())


def _texts(tokens: list[Token]) -> tuple[str, ...]:
    return tuple(token.text for token in tokens)


def _unnamed(tokens: list[Token], objects: list[NounChunk], always: bool) -> NounChunk | None:
    """Returns a subject that comes before any object, and does not say what it is."""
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


def _unused(tokens: list[Token]) -> Iterator[Token]:
    """Neither model knows what "not" means, so all that it denies is left out, as is any order."""
    denied = False
    for index, token in enumerate(tokens):
        denied &= token.tag not in (Tag.JOIN, Tag.CLAUSE)
        after = tokens[index + 1 : index + 2]
        stillness = bool(after) and after[0].lemma("VERB") == "move"
        denied |= token.word in words.NEGATIONS and not stillness
        if denied or token.word in _TIMES:
            yield token
        denied &= token.tag != Tag.HEAD


def _plain(chunk: NounChunk, noun: str, with_places: bool) -> Mention:
    def shows(token: Token) -> bool:
        placed = token.word in words.PLACES or token.word in words.ORDINALS
        opens = token.tag in (Tag.DETERMINER, Tag.NUMBER) or token.word in words.MANY
        before = token.position <= chunk.head.position
        return token.word[0].isalnum() and not (before and (opens or (placed and not with_places)))

    said = [
        noun if t is chunk.head else t.word for t in chunk.tokens if t is chunk.head or shows(t)
    ]
    query = " ".join(said) if noun else ""
    return Mention(chunk.phrase, noun, query, query)


def _qualified(
    mention: Mention, chunk: NounChunk, own: list[Token], said: list[Token], *, last: bool
) -> Mention:
    """`own` are the words from its phrase to the next one, whose last may lead to that."""
    tail = [token for token in own if token.position > chunk.tokens[-1].position]
    relation, link = ("", None) if last or _is_listed(own) else _relation(tail)
    places: list[str] = []
    motions, heading = [], False
    for index, token in enumerate(own):
        before, after = (own[n].word if 0 <= n < len(own) else "" for n in (index - 1, index + 1))
        if motion := _motion(token):
            motions.append("still" if before in words.NEGATIONS else motion)
            heading = token in tail and token.tag == Tag.VERB and motion != "still"
        elif token is link or (token.word.startswith(("far", "furth")) and after in words.PLACES):
            continue
        elif heading and token.word in _HEADINGS:
            motions.append(_HEADINGS[token.word])
        elif place := words.PLACES.get(token.word):
            # "Walks to the left" is a heading, where "walks on the left" is a place.
            leads = {t.word for t in own[max(index - 2, 0) : index]}
            heading &= not leads & {"on", "in", "at"}
            if not (heading and "from" in leads):
                (motions if heading else places).append(place)
    ordinals = [words.ORDINALS[token.word] for token in own if token.word in words.ORDINALS]
    if ordinals and not places:
        places = ["left"]
    return dataclasses.replace(
        mention,
        description=_joined(said),
        places=tuple(dict.fromkeys(places)),
        ordinal=ordinals[0] if ordinals else 1,
        motions=tuple(dict.fromkeys(motions)),
        relation=relation,
        is_described=any(token.tag not in (Tag.JOIN, Tag.CLAUSE) for token in tail),
    )


def _is_worn(chunk: NounChunk) -> bool:
    return not chunk.is_object and bool(
        {chunk.head.word, chunk.noun} & (words.CLOTHES | words.COLOURS)
    )


def _is_listed(own: list[Token]) -> bool:
    return bool(own) and own[-1].tag in (Tag.JOIN, Tag.CLAUSE)


def _relation(tail: list[Token]) -> tuple[str, Token | None]:
    """Reads "next to", "behind" or "left of" at the end of the words that lead to an object."""
    for token in tail[-2:][::-1]:
        # "On the left of the dog" relates, and "on the left with a dog" does not.
        needs = ("of", "to", "from") if token is not tail[-1] else ()
        is_side = token.word in ("left", "right", "top", "front")
        if token.word in words.RELATIONS and (tail[-1].word in needs if needs else not is_side):
            return words.RELATIONS[token.word], token
    return "with", None


def _motion(token: Token) -> str | None:
    verb = token.tag == Tag.VERB or (token.tag == Tag.MODIFIER and token.word.endswith("ing"))
    if token.tag in (Tag.ADVERB, Tag.ADJECTIVE) or token.word in ("still", "parked", "stationary"):
        return words.MOTIONS.get(token.word)
    if token.tag == Tag.MODIFIER and words.MOTIONS.get(token.word) in ("fast", "slow"):
        return words.MOTIONS[token.word]
    return words.MOTIONS.get(token.lemma("VERB")) if verb else None


def _is_seen(token: Token) -> bool:
    """Mere moving and stopping show in a track, and in no single picture."""
    verb = token.lemma("VERB")
    unseen = verb in words.STATES | words.TRAVEL or _motion(token) == "still"
    return token.tag == Tag.VERB and not unseen and token.word not in words.PLACES
