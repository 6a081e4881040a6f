"""Which checkpoint is the best."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import stdtrit

# To replace a model that works untrained, it must be this sure to be at most that much worse.
_CONFIDENCE, _POINTS = 0.95, 1.0


@dataclasses.dataclass
class BestCheckpoint:
    """It is saved with each checkpoint."""

    best: dict[str, Any] | None = None  # The step and its score.
    start: dict[str, Any] | None = None  # The score of step 0, and that of each record.

    def offer(self, step: int, score: float, records: Mapping[str, float]) -> bool:
        """Tells whether this step is now the best."""
        if not step:
            self.start = {"score": score, "records": dict(records)}
        elif (self.best and score <= self.best["score"]) or not self._beats_start(records):
            return False
        self.best = {"step": step, "score": score}
        return True

    def _beats_start(self, records: Mapping[str, float]) -> bool:
        """On a few videos, one of several checkpoints will lead by chance."""
        if not self.start:
            return True
        before = self.start["records"]
        gains = np.array([score - before[key] for key, score in records.items() if key in before])
        if (count := len(gains)) < 2:
            return False
        doubt = stdtrit(count - 1, _CONFIDENCE) * gains.std(ddof=1) / np.sqrt(count)
        return gains.mean() > doubt - _POINTS
