"""The errors and warnings that checking an annotation file produces."""

import dataclasses
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

from omnistvg_jax.formats.grounding import Annotation


@dataclasses.dataclass(frozen=True)
class Problem:
    """An error, which makes a record unusable, or a warning, which is corrected automatically."""

    message: str  # What is wrong, and how to fix it.
    warning_kind: str = ""  # A short description by which warnings are counted; "" for an error.


ModelCheck = Callable[[Annotation], Iterable[Problem]]  # Finds what exceeds a model's limits.


@dataclasses.dataclass
class AnnotationCheck:
    """The result of checking one annotation file. `problems` holds (video, record key, problem)."""

    problems: list[tuple[str, str, Problem]] = dataclasses.field(default_factory=list)
    videos: dict[str, str] = dataclasses.field(default_factory=dict)  # By record key.
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    usable: dict[str, Annotation] = dataclasses.field(default_factory=dict)  # Words count from 0.
    folder: pathlib.Path = pathlib.Path()  # The folder of the videos.

    def add(self, key: str, problems: Iterable[Problem]) -> None:
        self.problems += [(self.videos.get(key, key), key, problem) for problem in problems]


def error_message(problems: Iterable[Problem]) -> str:
    return " ".join(problem.message for problem in problems if not problem.warning_kind)


def warning_kinds(problems: Iterable[Problem]) -> list[str]:
    return sorted({problem.warning_kind for problem in problems if problem.warning_kind})


def format_range(values: list[Any]) -> str:
    if not values:
        return "none"
    return f"{min(values):g} to {max(values):g}, mean {sum(values) / len(values):.1f}"
