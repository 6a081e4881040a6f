"""Which checkpoint is the best."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

_ERRORS = 2.0  # The standard errors by which a checkpoint must beat a model that works untrained.


@dataclasses.dataclass
class Choice:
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
        return len(gains) > 1 and gains.mean() > _ERRORS * gains.std(ddof=1) / np.sqrt(len(gains))
