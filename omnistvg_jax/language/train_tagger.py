"""Trains the tagger on captions that spaCy labels. CONTRIBUTING.md says how to run it."""

import argparse
import pathlib
import random
import re
from collections.abc import Sequence
from typing import Any

import lemminflect
import pycrfsuite

from omnistvg_jax.core import optional
from omnistvg_jax.language import lexicon, tagger
from omnistvg_jax.language.grammar import Tag

_SPACY_MODELS = "en_core_web_md", "en_core_web_sm"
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
    "CCONJ": Tag.CONJUNCTION,
    "SCONJ": Tag.CLAUSE,
    "PUNCT": Tag.CLAUSE,
}
_INITIALS = {tag.value: tag[0] for tag in Tag} | {Tag.ADVERB.value: "b", Tag.PRONOUN.value: "-"}
_BEFORE_A_HEAD = {"amod", "compound", "nmod", "poss", "nummod", "det", "predet"}
# Each word with its tag. The tag is in capitals inside a subject, so the CRF expects a verb next.
TaggedWords = list[tuple[str, str]]


def fit(captions: Sequence[str], output: pathlib.Path) -> None:
    """Trains on the captions to which two spaCy models give the same tags."""
    spacy = optional.require("spacy", "Labelling captions")
    models = (spacy.load(name, exclude=["ner", "lemmatizer"]) for name in _SPACY_MODELS)
    tagged = (map(_tag_document, model.pipe(captions)) for model in models)
    train([one for one, other in zip(*tagged, strict=True) if one == other], output)


def train(sentences: list[TaggedWords], output: pathlib.Path) -> None:
    rng, trainer = random.Random(0), pycrfsuite.Trainer(verbose=False)
    augmenter = _Augmenter(clean := list(filter(_is_plausible, sentences)), rng)
    for sentence in clean + [augmenter.sentence() for _ in clean]:
        words, labels = zip(*sentence, strict=True)
        content = (Tag.HEAD, Tag.MODIFIER, Tag.VERB)
        hidden = {n for n, t in enumerate(labels) if t.lower() in content and rng.random() < 0.3}
        trainer.append(tagger.features(list(words), hidden), labels)
    trainer.set_params({"c1": 0.5, "c2": 0.1, "max_iterations": 80, "feature.minfreq": 3})
    trainer.train(str(output))


class _Augmenter:
    """Augments the data with new clauses, recombined from parts of the captions.

    Captions hold few verbs that could be nouns, as in "a man in red waves", and spaCy mistags them.
    """

    def __init__(self, sentences: list[TaggedWords], rng: random.Random) -> None:
        self._choice, self._uniform = rng.choice, rng.random
        self._subjects = _find_runs(sentences, r"^d?m*h")
        self._postmodifiers = _find_runs(sentences, r"(?<=h)pd?m*h")
        self._objects = _find_runs(sentences, r"(?<=v)[pb]*(?:[dn]?m*h(?:pd?m*h)?)?")
        worn = (part[-2][0] for part in self._postmodifiers if part[0][0] == "in" and len(part) > 2)
        self._colours = [word for word in worn if lexicon.may_be(word, "ADJ")]
        self._nouns, self._verbs, self._adverbs = (
            sorted(
                {lexicon.lemma(part[0][0], kind) for part in _find_runs(sentences, letter, kind)}
            )
            for letter, kind in (("h", "NOUN"), ("v", "VERB"), ("b", "ADV"))
        )
        self._adverbs += [word for word in self._adverbs if lexicon.may_be(word, "NOUN")] * 3

    def sentence(self) -> TaggedWords:
        joined = [*self._clause(), ("and", Tag.CONJUNCTION)] if self._uniform() < 0.15 else []
        return joined + self._clause()

    def _clause(self) -> TaggedWords:
        *subject, (head, _) = self._choice(self._subjects)
        noun = self._choice(self._nouns) if self._uniform() < 0.5 else lexicon.lemma(head, "NOUN")
        if several := self._uniform() < 0.2:
            subject, noun = [w for w in subject if w[1] == Tag.MODIFIER], _inflect(noun, "NNS")
        subject += [(noun, Tag.HEAD), *self._postmodifier()]
        verb = _inflect(self._choice(self._verbs), "VBP" if several else "VBZ")
        adverb = [(self._choice(self._adverbs), Tag.ADVERB)] if self._uniform() < 0.2 else []
        rest = [(verb, Tag.VERB), *self._choice(self._objects), *adverb]
        return [(word, label.upper()) for word, label in subject] + rest

    def _postmodifier(self) -> TaggedWords:
        if (draw := self._uniform()) < 0.3:
            return self._choice(self._postmodifiers)
        if draw < 0.5:  # "In red", "in dark red" or "in red shorts".
            first, second = (self._choice(self._colours) for _ in range(2))
            worn: TaggedWords = self._choice(
                [
                    [(first, Tag.ADJECTIVE)],
                    [(first, Tag.ADJECTIVE), (second, Tag.ADJECTIVE)],
                    [(first, Tag.MODIFIER), (_inflect(self._choice(self._nouns), "NNS"), Tag.HEAD)],
                ]
            )
            return [("in", Tag.PREPOSITION), *worn]
        return [(str(int(self._uniform() * 100)), Tag.NUMBER)] if draw < 0.53 else []


def _find_runs(sentences: list[TaggedWords], pattern: str, kind: str = "") -> list[TaggedWords]:
    """Finds the runs whose tags' initials match a pattern. `kind` restricts their first word."""
    found = (
        [(word, label.lower()) for word, label in sentence[slice(*match.span())]]
        for sentence in sentences
        for match in re.finditer(pattern, _initials(sentence))
    )
    return [part for part in found if not kind or lexicon.may_be(part[0][0], kind)]


def _initials(sentence: TaggedWords) -> str:
    return "".join(_INITIALS.get(label.lower(), "-") for _, label in sentence)


def _inflect(lemma: str, tag: str) -> str:
    return (lemminflect.getInflection(lemma, tag) or [lemma])[0]


def _is_plausible(sentence: TaggedWords) -> bool:
    """Rejects a verb that both models took for a plural noun, as in "a dog bites a toy"."""
    initials = _initials(sentence)
    for match in re.finditer(r"d?m+h", initials):
        first, head = sentence[match.start()][0], sentence[match.end() - 1][0]
        doubtful = lexicon.lemma(head, "VERB") != head and head.endswith("s")
        verbless = "v" not in initials and len(sentence) > 5
        if doubtful and (first in ("a", "an") or initials[match.end() :][:1] == "d" or verbless):
            return False
    return bool(sentence)


def _tag_document(document: Any) -> TaggedWords:
    labelled, start = [], 0
    for piece, _ in tagger.tokenize(document.text):
        start = document.text.index(piece, start)
        span = document.char_span(start, start := start + len(piece), alignment_mode="expand")
        lineage = [span.root, *span.root.ancestors]
        in_subject = any(t.dep_.startswith("nsubj") and t.pos_ != "PRON" for t in lineage)
        tag = _tag(lineage)
        labelled.append((tagger.normalize(piece), tag.upper() if in_subject else str(tag)))
    return labelled


def _tag(lineage: list[Any]) -> Tag:
    """Maps a spaCy token, followed by its ancestors in the parse tree, to its tag."""
    token = lineage[0]
    if token.tag_ == "PRP$":
        return Tag.DETERMINER
    if token.pos_ not in ("DET", "NUM") and any(
        t.dep_ in _BEFORE_A_HEAD and token.i < t.head.i and t.head.pos_ in ("NOUN", "PROPN")
        for t in lineage
    ):
        return Tag.MODIFIER
    if token.text in (",", "to"):
        return Tag.CONJUNCTION if token.text == "," else Tag.PREPOSITION
    return _TAGS.get(token.pos_, Tag.ADVERB)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=pathlib.Path, help="a text file with one on each line")
    fit(parser.parse_args().captions.read_text("utf-8").splitlines(), tagger.MODEL)
