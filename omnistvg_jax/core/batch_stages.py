"""Divides a run whose batch grows into stages, each of one batch size."""

import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Stage:
    batch_size: int
    first_step: int = 0  # The number of steps before it.
    first_example: int = 0  # The number of examples in those steps.

    def examples_after(self, steps: int) -> int:
        """Both numbers count from the start of the run, as if this stage never ended."""
        return self.first_example + (steps - self.first_step) * self.batch_size

    def steps_for(self, examples: int) -> int:
        """Returns the fewest steps after which the run has seen that many examples."""
        return self.first_step + max(-((self.first_example - examples) // self.batch_size), 0)


def doubling(batch_size: int, after_examples: Iterable[int]) -> list[Stage]:
    """Doublings that fall within one step leave stages without any step."""
    stages = [Stage(batch_size)]
    for examples in sorted(after_examples):
        step = (last := stages[-1]).steps_for(examples)
        stages.append(Stage(2 * last.batch_size, step, last.examples_after(step)))
    return stages
