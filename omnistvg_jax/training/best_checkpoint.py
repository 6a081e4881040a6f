"""Tracks the checkpoint with the best validation score."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import stdtrit

# A checkpoint replaces a model that works untrained only if a paired t-test shows, with this
# confidence, that it is at most this many points worse. On a few videos, one may lead by chance.
_CONFIDENCE, _TOLERANCE = 0.95, 1.0


@dataclasses.dataclass
class BestCheckpoint:
    best: dict[str, Any] | None = None  # The best "step" so far, and its "score".
    start: dict[str, Any] | None = None  # The "score" of step 0, and that of each of its "records".

    def update(self, step: int, score: float, record_scores: Mapping[str, float]) -> bool:
        """Records a validation, and returns whether this step is now the best."""
        if step == 0:
            self.start = {"score": score, "records": dict(record_scores)}
        elif (self.best and score <= self.best["score"]) or not self._is_no_worse_than_start(
            record_scores
        ):
            return False
        self.best = {"step": step, "score": score}
        return True

    def _is_no_worse_than_start(self, record_scores: Mapping[str, float]) -> bool:
        if not self.start:
            return True
        before = self.start["records"]
        gains = np.array([x - before[key] for key, x in record_scores.items() if key in before])
        if (count := len(gains)) < 2:
            return False
        margin = stdtrit(count - 1, _CONFIDENCE) * gains.std(ddof=1) / np.sqrt(count)
        return gains.mean() - margin > -_TOLERANCE
