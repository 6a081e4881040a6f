"""Decodes candidates and their corrections. Zero corrections give the zero-shot engine's answer."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit, softmax

from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.language.words import split_words
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.zero_shot import spans, timeline
from omnistvg_jax.models.zero_shot.occurrences import scale_score
from omnistvg_jax.models.zero_shot.timeline import SampledTube
from omnistvg_jax.ops import boxes

# The logits that stand for the engine's decisions, and that a correction has to overcome.
_INSIDE_LOGIT = 1.5  # For a frame inside the span. A frame outside gets the negative.
_SELECTED_LOGIT, _REJECTED_LOGIT = 2.0, -3.0  # For a tube and a phrase's head noun.
_OTHER_WORD_LOGIT = -7.0  # For a tube and any other word.


class CandidateOutputs(NamedTuple):
    """The engine's logits for one video, or the corrections to them and to its boxes."""

    presence: np.ndarray  # [Q, L] sigmoid logits that the word names the tube
    choice: np.ndarray  # [Q, L] softmax logits, in which the tubes compete for the word
    inside: np.ndarray  # [T] sigmoid logits that the frame is inside the span
    boxes: np.ndarray  # [R, 4]

    @classmethod
    def zeros(cls, candidates: Candidates) -> Self:
        pairs = len(candidates.scores), len(candidates.words)
        shapes = pairs, pairs, len(candidates), candidates.boxes_cxcywh.shape
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))


def prior_logits(candidates: Candidates) -> CandidateOutputs:
    """Expresses the engine's answer as logits."""
    prior, heads = CandidateOutputs.zeros(candidates), [p.position for p in candidates.phrases]
    prior.presence[:] = _OTHER_WORD_LOGIT
    is_selected = candidates.tube_phrases[:, None] == np.arange(len(heads))
    prior.presence[:, heads] = np.where(is_selected, _SELECTED_LOGIT, _REJECTED_LOGIT)
    prior.choice[:, heads] = candidates.choice_logits
    prior.inside[:] = -_INSIDE_LOGIT
    prior.inside[candidates.span] = _INSIDE_LOGIT
    return prior


class CandidateDecoder:
    def __init__(
        self, candidates: Candidates, correction: CandidateOutputs, threshold: float
    ) -> None:
        self._candidates, self._correction, self._threshold = candidates, correction, threshold
        self._prior = prior_logits(candidates)

    def decode(self) -> Grounding:
        candidates, video = self._candidates, self._candidates.timeline
        empty = Grounding(candidates.caption, *video.size, candidates.fps, video.num_frames)
        answer = empty.with_occurrences(self._occurrences())
        return dataclasses.replace(answer, notes=tuple(self._notes(answer)))

    def _occurrences(self) -> Iterator[FrameOccurrence]:
        """Yields the best first. Another's score falls if its frames were corrected downwards."""
        candidates, change = self._candidates, self._correction.inside
        inside = self._prior.inside + change
        found = list(spans.positive_spans(inside))
        if not found and np.ptp(inside):  # The event is somewhere, even if all logits are negative.
            found = list(spans.positive_spans(inside - (inside.max() + inside.min()) / 2))
        found = found or [range(len(candidates))]
        decoded = [(span, one) for span in found if (one := self._occurrence(span))]
        if not decoded:
            return
        best_span, best = decoded[0]
        yield best
        taken = {timestep for span, _ in decoded for timestep in span}
        others = [pair for pair in candidates.other_occurrences if taken.isdisjoint(pair[0])]
        for span, occurrence in decoded[1:] + others:
            factor = np.exp(min(change[span].mean() - change[best_span].mean(), 0))
            capped = dataclasses.replace(occurrence, score=min(occurrence.score, best.score))
            yield scale_score(capped, float(factor))

    def _occurrence(self, span: range) -> FrameOccurrence | None:
        if not len(tubes := np.unique(self._candidates.rows_in(span)[1])):
            return None
        objects = [self._subject(tubes)] if self._candidates.subject else self._objects(tubes)
        occurrence = self._candidates.timeline.occurrence(span, objects)
        return occurrence and scale_score(occurrence, 1)  # This rounds the score.

    def _subject(self, tubes: np.ndarray) -> tuple[Phrase, list[SampledTube]]:
        """Picks the tube with the highest choice logit for the subject's head noun."""
        phrase = self._candidates.phrases[0]
        before = self._prior.choice[tubes, phrase.position].astype(float)
        after = before + self._correction.choice[tubes, phrase.position]
        tube = tubes[best := after.argmax()]
        if self._candidates.tube_phrases[tube] < 0:  # "No tube" has a logit of 0.
            return phrase, [self._corrected(tube, softmax([*after, 0])[best])]
        gain = np.log(softmax(after)[best] / softmax(before)[best])
        return phrase, [self._corrected(tube, expit(logit(self._candidates.scores[tube]) + gain))]

    def _objects(self, tubes: np.ndarray) -> Iterator[tuple[Phrase, list[SampledTube]]]:
        """Gives each tube to its likeliest word, up to the number that the word's phrase states."""
        candidates, change = self._candidates, self._correction.presence[tubes]
        logits = self._prior.presence[tubes] + change
        rows, words = np.arange(len(tubes)), logits.argmax(1)
        logits, change = logits[rows, words], change[rows, words]
        was_selected = self._prior.presence[tubes, words] > 0
        scores = expit(np.where(was_selected, logit(candidates.scores[tubes]) + change, logits))
        keep = (logits > 0) & (was_selected | (scores >= self._threshold))
        phrases = {
            n: Phrase(word, n, None) for n, word in enumerate(split_words(candidates.caption))
        }
        phrases |= {phrase.position: phrase for phrase in candidates.phrases}
        present = {candidates.phrases[index].position for index in candidates.present_phrases}
        for word in sorted({*present, *words[keep].tolist()}):
            kept = rows[keep & (words == word)]
            kept = np.sort(kept[np.argsort(-logits[kept], kind="stable")][: phrases[word].count])
            yield phrases[word], [self._corrected(tubes[row], scores[row]) for row in kept]

    def _corrected(self, tube: int, score: float) -> SampledTube:
        rows = slice(*self._candidates.row_splits[tube : tube + 2])
        cxcywh = boxes.apply_deltas(
            self._candidates.boxes_cxcywh[rows], self._correction.boxes[rows]
        )
        return SampledTube(self._candidates.timesteps[rows], cxcywh, float(score))

    def _notes(self, answer: Grounding) -> Iterator[str]:
        """Keeps the engine's note that the subject is absent, unless the score has been raised."""
        candidates = self._candidates
        yield candidates.notes[0]  # How the sentence was parsed.
        if not candidates.subject:
            yield from timeline.missing_object_notes(candidates.phrases, answer.tubes)
            return
        limit = max(self._threshold, round(float(candidates.scores.max()), 4))
        if all((tube.score or 0) <= limit for tube in answer.tubes):
            yield from candidates.notes[1:]
