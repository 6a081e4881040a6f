"""Makes chances of a trained model's tube scores, and keeps the right number of tubes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from scipy import optimize
from scipy.special import expit, log_expit, logit

from omnistvg_jax.core.typed import Fraction, Record
from omnistvg_jax.formats.grounding import Annotation, Grounding, Occurrence, Tube
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.ops import boxes

NO_OBJECT = "No object was found."
_FOLLOWS = 0.3  # The mean IoU above which a tube follows an object.
_EDGE = 5e-5  # Scores have four decimals.
_PRIOR = 0.5  # The weight of the squared distance from the prior, against that of one tube.


class Calibration(Record):
    """Platt scaling of a score's logit."""

    slope: float
    offset: float
    least_score: Fraction  # Of a tube that is kept, before the scaling.

    @classmethod
    def prior(cls, no_object_weight: float) -> Self:
        """Undoes the weight of "no object" in the loss, which multiplies that class's odds."""
        offset = float(np.log(np.clip(no_object_weight, 0.01, 100)))
        return cls(slope=1.0, offset=offset, least_score=float(expit(-offset)))

    def fitted(self, truths: Mapping[str, Annotation], found: Mapping[str, Grounding]) -> Self:
        """`found` holds every query's tube. The result keeps as many as there are objects."""
        judged = [pair for key in sorted(found) for pair in _judged(truths[key], found[key])]
        if not judged:
            return self
        scores, right = np.array(judged).T
        logits, signs = _logit(scores), 2 * right - 1

        def cost(line: np.ndarray) -> float:
            distance = np.square(line - [self.slope, self.offset]).sum()
            return _PRIOR * distance - log_expit(signs * (line[0] * logits + line[1])).sum()

        start, bounds = [self.slope, self.offset], [(0.05, None), (None, None)]
        slope, offset = optimize.minimize(cost, start, bounds=bounds).x.round(4).tolist()
        objects = sum(len(truths[key].tubes) for key in found)
        return type(self)(slope=slope, offset=offset, least_score=_cut(scores, objects))

    def probability(self, score: float) -> float:
        return round(float(expit(self.slope * _logit(np.array(score)) + self.offset)), 4)

    def __call__(self, found: Grounding, least_chance: float | None = None) -> Grounding:
        """`least_chance` takes the place of its own threshold."""

        def is_kept(score: float) -> bool:
            if least_chance is None:
                return score > self.least_score
            return self.probability(score) >= least_chance

        def calibrated(one: Occurrence) -> Occurrence:
            kept = [(tube, tube.score or 0) for tube in one.tubes if is_kept(tube.score or 0)]
            tubes = tuple(
                dataclasses.replace(t, score=self.probability(score)) for t, score in kept
            )
            best = max((score for _, score in kept), default=0)
            score = best and one.score * self.probability(best) / best
            return dataclasses.replace(one, score=score, tubes=tubes)

        given = found.occurrences or [Occurrence(found.start, found.end, 1, found.tubes)]
        best, *others = sorted(map(calibrated, given), key=lambda one: -one.score)
        found = found.with_occurrences([best, *(one for one in others if one.tubes)])
        notes = found.notes if found.tubes else tuple(dict.fromkeys([*found.notes, NO_OBJECT]))
        return dataclasses.replace(found, notes=notes)


def _logit(scores: np.ndarray) -> np.ndarray:
    return logit(scores.clip(_EDGE, 1 - _EDGE))


def _cut(scores: np.ndarray, count: int) -> float:
    """Returns the score that the nearest to `count` of the scores exceed."""
    levels = np.unique(scores)
    cuts = np.hstack([0, expit((_logit(levels[:-1]) + _logit(levels[1:])) / 2)])
    kept = len(scores) - np.searchsorted(np.sort(scores), cuts, "right")
    return round(float(cuts[np.abs(kept - count).argmin()]), 6)


def _judged(truth: Annotation, found: Grounding) -> Iterator[tuple[float, bool]]:
    """Yields each tube's score, and whether it follows an object that no surer tube follows."""
    free, scale = list(truth.tubes), metrics.box_scale(truth, found)
    for tube in sorted(found.tubes, key=lambda tube: -(tube.score or 0)):
        overlaps = [mean_iou(tube, other, scale) for other in free]
        if follows := max(overlaps, default=0) > _FOLLOWS:
            del free[int(np.argmax(overlaps))]
        yield tube.score or 0, follows


def mean_iou(tube: Tube, other: Tube, scale: np.ndarray | float = 1) -> float:
    """Over the frames that both have. `scale` takes the first's boxes to the other's pixels."""
    start, end = max(tube.start, other.start), min(tube.end, other.end)
    if end <= start:
        return 0.0
    first, second = (t.boxes_xyxy[start - t.start : end - t.start] for t in (tube, other))
    return float(boxes.iou(first * scale, second).mean())
