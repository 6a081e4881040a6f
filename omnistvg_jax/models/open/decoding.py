"""From candidates and their corrections to occurrences. With no correction, it is the engine's."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit, softmax

from omnistvg_jax.formats.grounding import Grounding, Occurrence
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.language.words import split_words
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.zero_shot import engine, spans, timeline
from omnistvg_jax.models.zero_shot.timeline import Pick
from omnistvg_jax.ops import boxes

# In logits: how firmly the engine's decisions are held, before anything is learned.
_SPAN, _CHOSEN, _PASSED_OVER, _UNNAMED = 1.5, 2.0, -3.0, -7.0


class Values(NamedTuple):
    """The engine's logits, or corrections to them and to its boxes."""

    presence: np.ndarray  # [Q, L] "this word names this tube"
    choice: np.ndarray  # [Q, L] the same, where the tubes compete for the word
    inside: np.ndarray  # [T]
    boxes: np.ndarray  # [R, 4]

    @classmethod
    def zeros(cls, found: Candidates) -> Self:
        pairs = len(found.owners), len(found.words)
        shapes = pairs, pairs, len(found), found.boxes_cxcywh.shape
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))


def priors(found: Candidates) -> Values:
    values, heads = Values.zeros(found), [phrase.position for phrase in found.phrases]
    values.presence[:] = _UNNAMED
    chosen = found.owners[:, None] == np.arange(len(heads))
    values.presence[:, heads] = np.where(chosen, _CHOSEN, _PASSED_OVER)
    values.choice[:, heads] = found.worth
    values.inside[:] = -_SPAN
    values.inside[found.span.start : found.span.stop] = _SPAN
    return values


@dataclasses.dataclass(frozen=True)
class Decoder:
    found: Candidates
    prior: Values
    correction: Values
    threshold: float

    def __call__(self) -> Grounding:
        found, timeline_ = self.found, self.found.timeline
        about = found.caption, *timeline_.size, found.fps, timeline_.num_frames
        answer = Grounding(*about).with_occurrences(self._occurrences())
        return dataclasses.replace(answer, notes=tuple(self._notes(answer)))

    def _occurrences(self) -> Iterator[Occurrence]:
        """A lesser one loses as much as its frames have been corrected down from the best's."""
        found, change = self.found, self.correction.inside
        inside = self.prior.inside + change
        runs = list(spans.runs(inside))
        if not runs and np.ptp(inside):  # The event is somewhere, however unlike it all frames are.
            runs = list(spans.runs(inside - (inside.max() + inside.min()) / 2))
        own = [(run, one) for run in runs or [range(len(found))] if (one := self._occurrence(run))]
        if not own:
            return
        (span, best), taken = own[0], np.zeros(len(found), bool)
        yield best
        for run, _ in own:
            taken[run] = True
        for run, one in own[1:] + [pair for pair in found.others if not taken[pair[0]].any()]:
            factor = np.exp(min(change[run].mean() - change[span].mean(), 0))
            capped = dataclasses.replace(one, score=min(one.score, best.score))
            yield engine.scored(capped, float(factor))

    def _occurrence(self, span: range) -> Occurrence | None:
        found = self.found
        if not len(seen := found.seen(span)):
            return None
        picks = [self._subject(seen)] if found.subject else self._objects(seen)
        one = found.timeline.occurrence(span, picks)
        return one and engine.scored(one, 1)

    def _subject(self, seen: np.ndarray) -> tuple[Phrase, list[Pick]]:
        word = (phrase := self.found.phrases[0]).position
        before = self.prior.choice[seen, word].astype(float)
        after = before + self.correction.choice[seen, word]
        best, none = int(after.argmax()), 0  # The logit of no tube being right.
        if self.found.owners[tube := seen[best]] < 0:
            return phrase, [self._pick(tube, softmax([*after, none])[best])]
        gain = np.log(softmax(after)[best] / softmax(before)[best])
        return phrase, [self._pick(tube, expit(logit(self.found.scores[tube]) + gain))]

    def _objects(self, seen: np.ndarray) -> Iterator[tuple[Phrase, list[Pick]]]:
        """A tube goes to its likeliest word, and a word keeps as many as its phrase counts."""
        found, change = self.found, self.correction.presence[seen]
        logits = self.prior.presence[seen] + change
        rows, words = np.arange(len(seen)), logits.argmax(1)
        logits, change = logits[rows, words], change[rows, words]
        agrees = self.prior.presence[seen, words] > 0
        scores = expit(np.where(agrees, logit(found.scores[seen]) + change, logits))
        kept = (logits > 0) & (agrees | (scores >= self.threshold))
        named = {n: Phrase(word, n, None) for n, word in enumerate(split_words(found.caption))}
        named |= {phrase.position: phrase for phrase in found.phrases}
        sought = {found.phrases[index].position for index in found.sought}
        for word in sorted({*sought, *words[kept].tolist()}):
            own = rows[kept & (words == word)]
            own = np.sort(own[np.argsort(-logits[own], kind="stable")][: named[word].count])
            yield named[word], [self._pick(seen[row], scores[row]) for row in own]

    def _pick(self, tube: int, score: float) -> Pick:
        found, rows = self.found, slice(*self.found.edges[tube : tube + 2])
        moved = boxes.apply_deltas(found.boxes_cxcywh[rows], self.correction.boxes[rows])
        return Pick(found.samples[rows], moved, float(score))

    def _notes(self, answer: Grounding) -> Iterator[str]:
        reading, *doubts = self.found.notes
        yield reading
        if not self.found.subject:
            yield from timeline.shortfalls(self.found.phrases, answer.tubes)
        elif all((tube.score or 0) <= self._doubted for tube in answer.tubes):
            yield from doubts

    @property
    def _doubted(self) -> float:
        """The score up to which the engine's doubt that the subject is there still stands."""
        return max(self.threshold, round(float(self.found.scores.max()), 4))
