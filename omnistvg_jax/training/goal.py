"""A validation score at which a run of a scaling experiment ends."""

import dataclasses
import math

_FIRST_VALIDATION = 4


@dataclasses.dataclass(frozen=True)
class Goal:
    """A run with a goal validates often, so it skips the validation loss and the drawings."""

    score: float  # In `train.best_by`.
    last_step: int  # The run gives up after this step.
    points: int  # The number of validations for each doubling of the step count.

    def validates_after(self, step: int) -> bool:
        """Gives runs of any length the same relative precision. `step` counts from 1."""
        if step < _FIRST_VALIDATION:
            return False
        now, before = (math.floor(self.points * math.log2(n)) for n in (step, step - 1))
        return now > before
