"""Decodes candidates and their corrections. Zero corrections give the zero-shot engine's answer."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit, softmax

from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.language.words import split_words
from omnistvg_jax.models.open.candidates import Candidates, EngineVerdict
from omnistvg_jax.models.zero_shot import spans, timeline
from omnistvg_jax.models.zero_shot.occurrences import scale_score
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.timeline import SampledTube
from omnistvg_jax.models.zero_shot.tracking import Detections
from omnistvg_jax.models.zero_shot.verification import rejection_note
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
    chance: np.ndarray  # [T] log odds that the sentence is true, to be averaged over the span

    @classmethod
    def zeros(cls, candidates: Candidates) -> Self:
        pairs = len(candidates.scores), len(candidates.words)
        shapes = pairs, pairs, len(candidates), candidates.boxes_cxcywh.shape, len(candidates)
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
    prior.chance[:] = candidates.verdict.logit if candidates.verdict else 0
    return prior


class CandidateDecoder:
    """With a verdict, `threshold` applies to the sentence's corrected chance, as in the engine.

    With `always_answers`, a chance below it gives a note and not an empty answer.
    """

    def __init__(
        self,
        candidates: Candidates,
        correction: CandidateOutputs,
        threshold: float | None,
        *,
        always_answers: bool,
    ) -> None:
        self._candidates, self._verdict = candidates, candidates.verdict
        self._correction = correction
        self._prior, self._always_answers = prior_logits(candidates), always_answers
        default = THRESHOLDS.least_chance if candidates.verdict else THRESHOLDS.presence
        self._threshold = default if threshold is None else threshold

    def decode(self) -> Grounding:
        candidates, video = self._candidates, self._candidates.timeline
        empty = Grounding(candidates.caption, *video.size, candidates.fps, video.num_frames)
        answer = empty.with_occurrences(self._occurrences())
        return dataclasses.replace(answer, notes=tuple(self._notes(answer)))

    @functools.cached_property
    def _decoded(self) -> list[tuple[range, FrameOccurrence]]:
        """The corrected spans that have tubes, the best first."""
        inside = self._prior.inside + self._correction.inside
        found = list(spans.positive_spans(inside))
        if not found and np.ptp(inside):  # The event is somewhere, even if all logits are negative.
            found = list(spans.positive_spans(inside - (inside.max() + inside.min()) / 2))
        found = found or [range(len(inside))]
        return [(span, one) for span in found if (one := self._occurrence(span))]

    def _chance(self, log_odds: float) -> float:
        """Corrects one of the engine's chances by what the network says of the best span."""
        span = self._decoded[0][0] if self._decoded else range(len(self._candidates))
        return float(expit(log_odds + float(self._correction.chance[span].mean())))

    def _occurrences(self) -> Iterator[FrameOccurrence]:
        """Yields the best first. Another's score falls if its frames were corrected downwards."""
        candidates, change, verdict = self._candidates, self._correction.inside, self._verdict
        if not (decoded := self._decoded) or (self._is_rejected and not self._always_answers):
            return
        best_span, best = decoded[0]
        if verdict:
            best = _judged(best, self._chance(verdict.logit), self._doubtful_part(verdict))
        yield best
        taken = {timestep for span, _ in decoded for timestep in span}
        others = [pair for pair in candidates.other_occurrences if taken.isdisjoint(pair[0])]
        for span, occurrence in decoded[1:] + others:
            factor = np.exp(min(change[span].mean() - change[best_span].mean(), 0))
            score = self._chance(logit(occurrence.score)) if verdict else occurrence.score
            score = min(score, best.score) * float(factor)
            if not verdict:
                yield dataclasses.replace(occurrence, score=round(score, 4))
            elif round(score, 4) >= self._threshold:
                yield _judged(occurrence, score, occurrence.doubt or self._doubtful_part(verdict))

    @property
    def _is_rejected(self) -> bool:
        return self._verdict is not None and self._chance(self._verdict.logit) < self._threshold

    def _doubtful_part(self, verdict: EngineVerdict) -> str:
        """The network judges the whole sentence, so only the engine's own doubt names a part."""
        is_doubted = verdict.chance < max(THRESHOLDS.sure_chance, self._threshold)
        return verdict.weakest if is_doubted else self._candidates.caption

    def _occurrence(self, span: range) -> FrameOccurrence | None:
        if not len(tubes := np.unique(self._candidates.rows_in(span)[1])):
            return None
        objects = [self._subject(tubes)] if self._candidates.subject else self._objects(tubes)
        occurrence = self._candidates.timeline.occurrence(span, objects)
        if not (occurrence and (verdict := self._verdict)):
            return occurrence and scale_score(occurrence, 1)  # This rounds the score.
        own, (is_start_open, is_end_open) = self._candidates.span, verdict.open_ends
        ends = is_start_open and span.start == own.start, is_end_open and span.stop == own.stop
        return dataclasses.replace(occurrence, score=verdict.chance, open_ends=ends)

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
        timesteps = self._candidates.timesteps[rows]
        return SampledTube(timesteps, cxcywh, float(score), self._by_frame(tube, rows))

    def _by_frame(self, tube: int, rows: slice) -> Detections | None:
        """Adds the close look's boxes, whose corrections are interpolated between the samples."""
        candidates, close = self._candidates, self._candidates.close_boxes
        if not close or not (own := close.tubes == tube).any():
            return None
        sampled = candidates.timeline.frame_ids[candidates.timesteps[rows]]
        frames, first = np.unique(np.hstack([close.frames[own], sampled]), return_index=True)
        cxcywh = np.vstack([close.boxes_cxcywh[own], candidates.boxes_cxcywh[rows]])[first]
        scores = np.hstack([close.scores[own], np.ones(len(sampled))])[first]
        deltas = [np.interp(frames, sampled, x) for x in self._correction.boxes[rows].T]
        cxcywh = boxes.apply_deltas(cxcywh, np.stack(deltas, 1).astype(np.float32))
        patches, logits = np.zeros_like(frames), np.zeros((len(frames), 0))  # A tube needs neither.
        return Detections(frames, patches, cxcywh, scores, logits)

    def _notes(self, answer: Grounding) -> Iterator[str]:
        candidates = self._candidates
        yield candidates.notes[0]  # How the sentence was parsed.
        if self._verdict and self._is_rejected:
            yield self._rejection_note(self._verdict, answer)
        elif not candidates.subject:
            yield from timeline.missing_object_notes(candidates.phrases, answer.tubes)
        else:  # The engine's note that the subject is absent stays, unless its score has risen.
            limit = max(self._threshold, round(float(candidates.scores.max()), 4))
            if all((tube.score or 0) <= limit for tube in answer.tubes):
                yield from candidates.notes[1:]

    def _rejection_note(self, verdict: EngineVerdict, answer: Grounding) -> str:
        if verdict.first and self._chance(verdict.first.logit) < self._threshold:
            verdict = verdict.first
        part, chance = self._doubtful_part(verdict), self._chance(verdict.logit)
        return rejection_note(self._candidates.phrases, part, chance, is_shown=bool(answer.tubes))


def _judged(occurrence: FrameOccurrence, chance: float, doubtful_part: str) -> FrameOccurrence:
    doubt = doubtful_part if chance < THRESHOLDS.sure_chance else ""
    return dataclasses.replace(occurrence, score=round(chance, 4), doubt=doubt)
