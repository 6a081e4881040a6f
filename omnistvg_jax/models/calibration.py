"""Turns a trained model's tube scores into probabilities, and chooses which tubes to keep."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from scipy import optimize
from scipy.special import expit, log_expit, logit

from omnistvg_jax.core.typed import Fraction, Record
from omnistvg_jax.formats.grounding import Annotation, FrameOccurrence, Grounding, Tube
from omnistvg_jax.metrics import tubes as metrics

NO_OBJECT = "No object was found."
_MIN_IOU = 0.3  # The mean IoU above which a tube is a true positive.
_EPSILON = 5e-5  # Scores have four decimals.
_L2_WEIGHT = 0.5  # Of the squared distance from the prior, relative to one tube's log loss.


class Calibration(Record):
    """Platt scaling of a score's logit."""

    slope: float
    offset: float
    least_score: Fraction  # The raw score that a tube has to exceed to be kept.

    @classmethod
    def prior(cls, no_object_weight: float) -> Self:
        """Undoes the weight of "no object" in the loss, which multiplies that class's odds."""
        offset = float(np.log(np.clip(no_object_weight, 0.01, 100)))
        return cls(slope=1.0, offset=offset, least_score=float(expit(-offset)))

    def fitted(
        self, truths: Mapping[str, Annotation], predictions: Mapping[str, Grounding]
    ) -> Self:
        """Fits to unfiltered predictions. The threshold keeps as many tubes as the labels have."""
        matches = [
            pair
            for key in sorted(predictions)
            for pair in _match_tubes(truths[key], predictions[key])
        ]
        if not matches:
            return self
        scores, labels = np.array(matches).T
        logits, signs = _logit(scores), 2 * labels - 1

        def cost(weights: np.ndarray) -> float:
            distance = np.square(weights - [self.slope, self.offset]).sum()
            return (
                _L2_WEIGHT * distance - log_expit(signs * (weights[0] * logits + weights[1])).sum()
            )

        start, bounds = [self.slope, self.offset], [(0.05, None), (None, None)]
        slope, offset = optimize.minimize(cost, start, bounds=bounds).x.round(4).tolist()
        objects = sum(len(truths[key].tubes) for key in predictions)
        return type(self)(
            slope=slope, offset=offset, least_score=_threshold_for_count(scores, objects)
        )

    def probability(self, score: float) -> float:
        return round(float(expit(self.slope * _logit(np.array(score)) + self.offset)), 4)

    def __call__(self, prediction: Grounding, threshold: float | None = None) -> Grounding:
        """Calibrates and filters the tubes. A `threshold` on probability replaces `least_score`."""

        def is_kept(score: float) -> bool:
            if threshold is None:
                return score > self.least_score
            return self.probability(score) >= threshold

        def calibrated(one: FrameOccurrence) -> FrameOccurrence:
            kept = [(tube, tube.score or 0) for tube in one.tubes if is_kept(tube.score or 0)]
            tubes = tuple(
                dataclasses.replace(t, score=self.probability(score)) for t, score in kept
            )
            best = max((score for _, score in kept), default=0)
            score = best and one.score * self.probability(best) / best
            return dataclasses.replace(one, score=score, tubes=tubes)

        occurrences = prediction.occurrences or [
            FrameOccurrence(prediction.start, prediction.end, 1, prediction.tubes)
        ]
        best, *others = sorted(map(calibrated, occurrences), key=lambda one: -one.score)
        prediction = prediction.with_occurrences([best, *(one for one in others if one.tubes)])
        notes = (
            prediction.notes
            if prediction.tubes
            else tuple(dict.fromkeys([*prediction.notes, NO_OBJECT]))
        )
        return dataclasses.replace(prediction, notes=notes)


def _logit(scores: np.ndarray) -> np.ndarray:
    return logit(scores.clip(_EPSILON, 1 - _EPSILON))


def _threshold_for_count(scores: np.ndarray, count: int) -> float:
    """Returns the threshold that about `count` of the scores exceed."""
    levels = np.unique(scores)
    cuts = np.hstack([0, expit((_logit(levels[:-1]) + _logit(levels[1:])) / 2)])
    kept = len(scores) - np.searchsorted(np.sort(scores), cuts, "right")
    return round(float(cuts[np.abs(kept - count).argmin()]), 6)


def _match_tubes(truth: Annotation, prediction: Grounding) -> Iterator[tuple[float, bool]]:
    """Yields each tube's score and whether it is a true positive, by greedy matching."""
    unmatched, scale = list(truth.tubes), metrics.box_scale(truth, prediction)
    for tube in sorted(prediction.tubes, key=lambda tube: -(tube.score or 0)):
        overlaps = [mean_iou(tube, other, scale) for other in unmatched]
        if is_match := max(overlaps, default=0) > _MIN_IOU:
            del unmatched[int(np.argmax(overlaps))]
        yield tube.score or 0, is_match


def mean_iou(tube: Tube, other: Tube, scale: np.ndarray | float = 1) -> float:
    """Averages over the frames in which both have a box. `scale` multiplies the first's boxes."""
    _, iou = metrics.tube_iou(tube, other, scale)
    return float(iou.mean()) if len(iou) else 0.0
