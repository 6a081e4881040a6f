"""A part-of-speech tagger: a conditional random field (CRF), held to the rules of `grammar`."""

import dataclasses
import functools
import itertools
import pathlib
import re
import threading
from collections.abc import Container, Iterator, Sequence

import lemminflect
import pycrfsuite

from omnistvg_jax.language import grammar, lexicon
from omnistvg_jax.language.grammar import State, Tag
from omnistvg_jax.language.words import PERSONS

MODEL = pathlib.Path(__file__).with_name("tagger.crfsuite")  # `train_tagger.py` writes it.
_TOKEN = re.compile(r"\w+(?:['\u2019-]\w+)*(?:(?<=s)['\u2019])?|[,;:.!?()&]")
_LOCK = threading.Lock()  # CRFsuite's tagger is not thread-safe.
_BEAM = 24  # The number of readings that the search keeps after each word.


@dataclasses.dataclass(frozen=True)
class Token:
    text: str
    position: int  # Of its whitespace-separated word.
    tag: Tag
    word: str  # The text in lower case, with a typo corrected.
    is_aside: bool = False  # Whether it stands in round brackets.

    @property
    def is_word(self) -> bool:
        return self.word[0].isalnum()

    def lemma(self, part_of_speech: str) -> str:
        return lexicon.lemma(self.word, part_of_speech)


def normalize(text: str) -> str:
    return text.lower().replace("\u2019", "'").replace("&", "and")


def tokenize(text: str) -> list[tuple[str, int]]:
    """Returns each word or punctuation mark, with the position of its whitespace-separated word."""
    return [(token, n) for n, word in enumerate(text.split()) for token in _TOKEN.findall(word)]


def tag(text: str, first: int = 0, *, as_typed: bool = False) -> list[Token]:
    """Returns a text's tagged tokens, without round brackets. Positions count from `first`."""
    tokens, depth = [], 0
    for piece, n in tokenize(text):
        if piece in "()":
            depth = max(depth + (1 if piece == "(" else -1), 0)
            continue
        word, is_name = normalize(piece), piece[1:] != piece[1:].lower() or (n and piece.istitle())
        word = word if as_typed or is_name else lexicon.corrected(word)
        tokens.append(Token(piece, first + n, Tag.CLAUSE, word, depth > 0))
    return [token for sentence in _sentences(tokens) for token in _tag_sentence(sentence)]


def _sentences(tokens: list[Token]) -> Iterator[list[Token]]:
    """Splits after full stops and the like, but not inside a word such as "3.5"."""
    start = 0
    for stop, token in enumerate(tokens, 1):
        if stop == len(tokens) or (token.word in ".?!;" and tokens[stop].position > token.position):
            yield tokens[start:stop]
            start = stop


def _tag_sentence(tokens: list[Token]) -> Iterator[Token]:
    """Tags the request, each aside and the rest apart. Final punctuation stays a `CLAUSE`."""

    def part(token: Token) -> str:
        return "stop" if token.word in ".?!" else "aside" if token.is_aside else "main"

    main = [token.word for token in tokens if part(token) == "main"]
    asking, state = grammar.split_request(main)
    tags = iter([Tag.REQUEST] * asking + _best_tags(main[asking:], state))
    last = None
    for kind, group in itertools.groupby(tokens, part):
        run = list(group)
        if kind == "main":
            own = list(itertools.islice(tags, len(run)))
        elif kind == "stop":
            own = [Tag.CLAUSE] * len(run)
        elif last in (Tag.DETERMINER, Tag.NUMBER, Tag.MODIFIER):  # "A (brown) dog".
            own = [Tag.MODIFIER] * len(run)
        elif all(lexicon.may_be(token.word, "ADJ") for token in run):
            own = [Tag.ADJECTIVE] * len(run)
        else:  # An aside says what something is: "(parked)", "(on the left)".
            own = _best_tags(["it", "is", *(token.word for token in run)], State())[2:]
        last = own[-1]
        yield from (dataclasses.replace(t, tag=one) for t, one in zip(run, own, strict=True))


def _best_tags(words: list[str], start: State) -> list[Tag]:
    """Returns the CRF's likeliest tags, less the costs of the rules that they break."""
    inputs = features(["someone" if word in PERSONS else word for word in words])
    with _LOCK:
        tags = [Tag(label.lower()) for label in _tagger().tag(inputs)]
    state = start
    for at, one in enumerate(tags):
        cost, state = grammar.step(state, one, words, at)
        if cost:
            return _search(words, inputs, start)
    return tags


def _search(words: list[str], inputs: list[list[str]], start: State) -> list[Tag]:
    """Viterbi's algorithm with a beam, over pairs of the CRF's label and the grammar's state."""
    labels, transitions, weights = _weights()
    beam: list[tuple[tuple[str, State], tuple[float, list[Tag]]]] = [(("", start), (0.0, []))]
    for at, names in enumerate(inputs):
        step = functools.cache(functools.partial(grammar.step, sentence=words, at=at))
        best: dict[tuple[str, State], tuple[float, list[Tag]]] = {}
        for label in labels:
            if (one := Tag(label.lower())) not in grammar.possible_tags(words[at]):
                continue
            emission = sum(weights.get((name, label), 0) for name in names)
            for (previous, state), (score, tags) in beam:
                cost, following = step(state, one)
                total = score + emission + transitions.get((previous, label), 0) - cost
                if (key := (label, following)) not in best or total > best[key][0]:
                    best[key] = total, [*tags, one]
        beam = sorted(best.items(), key=lambda item: -item[1][0])[:_BEAM]
    return beam[0][1][1]


def features(words: Sequence[str], hidden: Container[int] = ()) -> list[list[str]]:
    """Returns the CRF's features for each word. The words at `hidden` are treated as unknown."""
    edge, count = ["^"] * 3, len(words)
    count -= words[-1:] == ["."]  # Captions end with a full stop or not, and mean the same.
    seen = edge + ["?" if n in hidden else word for n, word in enumerate(words[:count])] + edge * 2
    classes = edge + [_word_classes(word) for word in words[:count]] + edge * 2

    # The last article or preposition, as "a" tells that "a brown bear walks" ends in no plural.
    leads = list(itertools.accumulate(seen, _last_function_word))

    def describe(at: int) -> list[str]:
        return [
            *(f"w{step}={seen[at + step]}" for step in range(-2, 3)),
            *(f"k{step}={classes[at + step]}" for step in range(-2, 3)),
            *(f"is={kind}" for kind in classes[at].split("+")),
            *(f"before={kind}" for kind in classes[at - 1].split("+")),
            *(f"after={kind}" for kind in classes[at + 1].split("+")),
            *(f"k,k{step}={classes[at]},{classes[at + step]}" for step in (-1, 1)),
            *(f"k,w{step}={classes[at]},{seen[at + step]}" for step in (-2, -1, 1)),
            *(f"w,k{step}={seen[at]},{classes[at + step]}" for step in (-1, 1)),
            f"k,lead={classes[at]},{leads[at - 1]}",
            f"k1,lead={classes[at + 1]},{leads[at - 1]}",
            f"k-1,k1={classes[at - 1]},{classes[at + 1]}",
            f"end={words[at - 3][-3:]}",
        ]

    return [describe(at + 3) for at in range(len(words))]


def _last_function_word(before: str, word: str) -> str:
    """Takes a short word that the dictionary lacks for an article or a preposition."""
    return word if len(word) <= 4 and word != "?" and not _in_dictionary(word) else before


@functools.lru_cache(2**16)
def _in_dictionary(word: str) -> bool:
    return bool(lemminflect.getAllLemmas(word).keys() - {"ADV"})


def _word_classes(word: str) -> str:
    """Returns all of a word's possible parts of speech, such as "NOUNs+VERBs" for "rides"."""
    if word.isdigit():
        return "digits"
    if word.endswith(("'s", "s'")):
        return "owner"
    if not word[0].isalnum():
        return word
    ending = next((end for end in ("ing", "ed", "s") if word.endswith(end)), "*")
    forms = (kind + ending * (lemmas[0] != word) for kind, lemmas in lexicon.lemmas(word).items())
    return "+".join(sorted(forms))


@functools.cache
def _tagger() -> pycrfsuite.Tagger:
    tagger = pycrfsuite.Tagger()
    tagger.open(str(MODEL))
    return tagger


@functools.cache
def _weights() -> tuple[list[str], dict[tuple[str, str], float], dict[tuple[str, str], float]]:
    """Returns the CRF's labels, and its weights by (label, next label) and by (feature, label)."""
    with _LOCK:
        model = _tagger().info()
    return list(model.labels), model.transitions, model.state_features
