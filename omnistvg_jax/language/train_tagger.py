"""Fits the tagger to captions that spaCy labels. CONTRIBUTING.md says how to run it."""

import argparse
import pathlib
import random
import re
from collections.abc import Sequence
from typing import Any

import lemminflect
import pycrfsuite

from omnistvg_jax.core import optional
from omnistvg_jax.language import tagger
from omnistvg_jax.language.tagger import Tag

_TEACHERS = "en_core_web_md", "en_core_web_sm"
_TAGS = {
    "NOUN": Tag.HEAD,
    "PROPN": Tag.HEAD,
    "PRON": Tag.PRONOUN,
    "DET": Tag.DETERMINER,
    "NUM": Tag.NUMBER,
    "VERB": Tag.VERB,
    "AUX": Tag.AUXILIARY,
    "ADP": Tag.PREPOSITION,
    "ADJ": Tag.ADJECTIVE,
    "CCONJ": Tag.JOIN,
    "SCONJ": Tag.CLAUSE,
    "PUNCT": Tag.CLAUSE,
}
_LETTERS = {tag.value: tag[0] for tag in Tag} | {Tag.ADVERB.value: "b", Tag.PRONOUN.value: "-"}
_BEFORE_A_HEAD = {"amod", "compound", "nmod", "poss", "nummod", "det", "predet"}
# Each word with its label: its tag, in capitals inside a subject, which says that a verb is due.
Labelled = list[tuple[str, str]]


def fit(captions: Sequence[str], output: pathlib.Path) -> None:
    """Only the captions on which both teachers agree are used."""
    spacy = optional.require("spacy", "Labelling captions")
    parsed = (spacy.load(name, exclude=["ner", "lemmatizer"]).pipe(captions) for name in _TEACHERS)
    opinions = (map(_labelled, documents) for documents in parsed)
    train([one for one, other in zip(*opinions, strict=True) if one == other], output)


def train(sentences: list[Labelled], output: pathlib.Path) -> None:
    rng, trainer = random.Random(0), pycrfsuite.Trainer(verbose=False)
    mixer = _Mixer(sound := list(filter(_is_sound, sentences)), rng)
    for sentence in sound + [mixer.sentence() for _ in sound]:
        words, labels = zip(*sentence, strict=True)
        content = (Tag.HEAD, Tag.MODIFIER, Tag.VERB)
        hidden = {n for n, t in enumerate(labels) if t.lower() in content and rng.random() < 0.3}
        trainer.append(tagger.features(list(words), hidden), labels)
    trainer.set_params({"c1": 0.5, "c2": 0.1, "max_iterations": 80, "feature.minfreq": 3})
    trainer.train(str(output))


class _Mixer:
    """Makes new clauses from the parts of the captions, with the labels that follow from grammar.

    Captions hold few verbs that could be nouns, as in "a man in red waves"; spaCy misreads them.
    """

    def __init__(self, sentences: list[Labelled], rng: random.Random) -> None:
        self._pick, self._chance = rng.choice, rng.random
        self._subjects = _parts(sentences, r"^d?m*h")
        self._additions = _parts(sentences, r"(?<=h)pd?m*h")
        self._objects = _parts(sentences, r"(?<=v)[pb]*(?:[dn]?m*h(?:pd?m*h)?)?")
        worn = (part[-2][0] for part in self._additions if part[0][0] == "in" and len(part) > 2)
        self._colours = [word for word in worn if tagger.may_be(word, "ADJ")]
        self._nouns, self._verbs, self._adverbs = (
            sorted({tagger.lemma(part[0][0], kind) for part in _parts(sentences, letter, kind)})
            for letter, kind in (("h", "NOUN"), ("v", "VERB"), ("b", "ADV"))
        )
        self._adverbs += [word for word in self._adverbs if tagger.may_be(word, "NOUN")] * 3

    def sentence(self) -> Labelled:
        joined = [*self._clause(), ("and", Tag.JOIN)] if self._chance() < 0.15 else []
        return joined + self._clause()

    def _clause(self) -> Labelled:
        *subject, (head, _) = self._pick(self._subjects)
        noun = self._pick(self._nouns) if self._chance() < 0.5 else tagger.lemma(head, "NOUN")
        if several := self._chance() < 0.2:
            subject, noun = [w for w in subject if w[1] == Tag.MODIFIER], _form(noun, "NNS")
        subject += [(noun, Tag.HEAD), *self._addition()]
        verb = _form(self._pick(self._verbs), "VBP" if several else "VBZ")
        adverb = [(self._pick(self._adverbs), Tag.ADVERB)] if self._chance() < 0.2 else []
        rest = [(verb, Tag.VERB), *self._pick(self._objects), *adverb]
        return [(word, label.upper()) for word, label in subject] + rest

    def _addition(self) -> Labelled:
        if (chance := self._chance()) < 0.3:
            return self._pick(self._additions)
        if chance < 0.5:  # "In red", "in dark red" or "in red shorts".
            first, second = (self._pick(self._colours) for _ in range(2))
            worn: Labelled = self._pick(
                [
                    [(first, Tag.ADJECTIVE)],
                    [(first, Tag.ADJECTIVE), (second, Tag.ADJECTIVE)],
                    [(first, Tag.MODIFIER), (_form(self._pick(self._nouns), "NNS"), Tag.HEAD)],
                ]
            )
            return [("in", Tag.PREPOSITION), *worn]
        return [(str(int(self._chance() * 100)), Tag.NUMBER)] if chance < 0.53 else []


def _parts(sentences: list[Labelled], pattern: str, kind: str = "") -> list[Labelled]:
    """Finds runs of tags by their letters. With a `kind`, their first word must be of it."""
    found = (
        [(word, label.lower()) for word, label in sentence[slice(*match.span())]]
        for sentence in sentences
        for match in re.finditer(pattern, _letters(sentence))
    )
    return [part for part in found if not kind or tagger.may_be(part[0][0], kind)]


def _letters(sentence: Labelled) -> str:
    return "".join(_LETTERS.get(label.lower(), "-") for _, label in sentence)


def _form(lemma: str, tag: str) -> str:
    return (lemminflect.getInflection(lemma, tag) or [lemma])[0]


def _is_sound(sentence: Labelled) -> bool:
    """Both teachers take some verbs for plural nouns, as in "a dog bites a toy"."""
    letters = _letters(sentence)
    for match in re.finditer(r"d?m+h", letters):
        first, head = sentence[match.start()][0], sentence[match.end() - 1][0]
        doubtful = tagger.lemma(head, "VERB") != head and head.endswith("s")
        verbless = "v" not in letters and len(sentence) > 5
        if doubtful and (first in ("a", "an") or letters[match.end() :][:1] == "d" or verbless):
            return False
    return bool(sentence)


def _labelled(document: Any) -> Labelled:
    labelled, start = [], 0
    for piece, _ in tagger.pieces(document.text):
        start = document.text.index(piece, start)
        span = document.char_span(start, start := start + len(piece), alignment_mode="expand")
        line = [span.root, *span.root.ancestors]
        in_subject = any(t.dep_.startswith("nsubj") and t.pos_ != "PRON" for t in line)
        tag = _tag(line)
        labelled.append((tagger.normal(piece), tag.upper() if in_subject else str(tag)))
    return labelled


def _tag(line: list[Any]) -> Tag:
    """Takes a token and its ancestors."""
    token = line[0]
    if token.tag_ == "PRP$":
        return Tag.DETERMINER
    if token.pos_ not in ("DET", "NUM") and any(
        t.dep_ in _BEFORE_A_HEAD and token.i < t.head.i and t.head.pos_ in ("NOUN", "PROPN")
        for t in line
    ):
        return Tag.MODIFIER
    if token.text in (",", "to"):
        return Tag.JOIN if token.text == "," else Tag.PREPOSITION
    return _TAGS.get(token.pos_, Tag.ADVERB)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=pathlib.Path, help="a text file with one on each line")
    fit(parser.parse_args().captions.read_text("utf-8").splitlines(), tagger.MODEL)
