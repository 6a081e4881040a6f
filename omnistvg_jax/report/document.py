"""An evaluation's report: one HTML file that needs no network. Tasks fill in its cases."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.metrics import breakdown
from omnistvg_jax.report import curves

UNUSABLE = "unusable records"
_PLAYED = 4  # Of the best, and of the worst.


class TimelineRow(NamedTuple):
    """A line of a case's timeline. Its bars are starts and ends in seconds."""

    label: str
    note: str
    true: list[list[float]]
    predicted: list[list[float]]
    colour: str = ""


@dataclasses.dataclass(frozen=True)
class ReportRow:
    """A row of the table, and what it opens to."""

    key: str
    words: Sequence[tuple[str, str | None]]  # The sentence that the model was given, in colours.
    values: Sequence[float | None]  # For the `columns`.
    shares: Mapping[str, float]  # From `breakdown`; none if it has no labels.
    duration: float = 0.0
    lanes: Sequence[TimelineRow] = ()
    notes: Sequence[str] = ()
    saliency: Sequence[tuple[float, int]] = ()  # Seconds, and heights from 0 to 100.
    clip: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class ReportContent:
    kind: str  # "tubes" or "moments".
    scores: Mapping[str, Any]
    columns: Sequence[str]  # The first is the score that is explained.
    cases: Sequence[ReportRow]


@dataclasses.dataclass(frozen=True)
class ReportContext:
    """What a task needs beside its evaluation."""

    skipped: Mapping[str, str]  # The reason for each unusable record.
    given: Mapping[str, str] = dataclasses.field(default_factory=dict)  # A control's sentences.
    shown: Collection[str] = ()  # The keys that were asked to play.

    def playing(self, scores: Mapping[str, float]) -> set[str]:
        ranked = sorted(scores, key=lambda key: -scores[key])
        return {*ranked[:_PLAYED], *ranked[-_PLAYED:], *self.shown}

    def notes(self, key: str, sentence: str) -> list[str]:
        return [f"The labels are for another sentence: {sentence}"] * (key in self.given)

    def unusable(self, key: str, sentence: str, columns: int) -> ReportRow:
        why = f"Unusable, so it scores zero: {self.skipped.get(key, 'it has no prediction.')}"
        return ReportRow(key, [(sentence, None)], [0] * columns, {UNUSABLE: 1.0}, notes=[why])


def write(
    path: storage.Path,
    title: str,
    notes: Sequence[str],
    findings: ReportContent,
    skipped: Mapping[str, str],
    history: curves.History,
) -> None:
    labelled = [case.shares for case in findings.cases if case.shares]
    totals: dict[str, float] = collections.defaultdict(float)
    for shares in sorted(labelled, key=len, reverse=True):  # The unusable come last.
        for cause, share in shares.items():
            totals[cause] += 100 * share / len(labelled)
    values: dict[str, Any] = {"title": title, "notes": notes, "skipped": skipped, "totals": totals}
    values |= {"rows": list(map(_row, findings.cases)), "charts": curves.charts(history)}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("report.html").render(findings=findings, **values)
    outputs.write(path, page.encode(errors="replace"))


def _row(case: ReportRow) -> dict[str, Any]:
    shares = {cause: round(100 * share, 1) for cause, share in case.shares.items()}
    lost = {
        cause: share for cause, share in shares.items() if cause not in breakdown.CREDITED_CAUSES
    }
    worst = max(lost, key=lost.__getitem__) if any(lost.values()) else ""
    return vars(case) | {"shares": [item for item in shares.items() if item[1]], "cause": worst}
