"""What a check reports."""

import dataclasses
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

from omnistvg_jax.formats.grounding import Annotation


@dataclasses.dataclass(frozen=True)
class Problem:
    message: str  # It names the fault and its fix.
    warning_kind: str = ""  # The kind of fault, if it has one safe reading. If not, it is an error.


ModelCheck = Callable[
    [Annotation], Iterable[Problem]
]  # What a model cannot take of a sound record.


@dataclasses.dataclass
class AnnotationCheck:
    """One annotation file."""

    # Each with its video and its record.
    problems: list[tuple[str, str, Problem]] = dataclasses.field(default_factory=list)
    videos: dict[str, str] = dataclasses.field(default_factory=dict)  # By record.
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    usable: dict[str, Annotation] = dataclasses.field(default_factory=dict)  # Words count from 0.
    folder: pathlib.Path = pathlib.Path()  # Of the videos.

    def add(self, record: str, problems: list[Problem]) -> None:
        self.problems += [(self.videos.get(record, record), record, p) for p in problems]


def errors(problems: list[Problem]) -> str:
    return " ".join(problem.message for problem in problems if not problem.warning_kind)


def mended(problems: list[Problem]) -> list[str]:
    return sorted({problem.warning_kind for problem in problems if problem.warning_kind})


def spread(values: list[Any]) -> str:
    if not values:
        return "none"
    return f"{min(values):g} to {max(values):g}, mean {sum(values) / len(values):.1f}"
