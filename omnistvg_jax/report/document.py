"""Writes an evaluation's report as one self-contained HTML file."""

import collections
import dataclasses
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.metrics.breakdown import CREDITED_CAUSES
from omnistvg_jax.report import curves

_NUM_EMBEDDED = 4  # This many of the best videos are embedded, and as many of the worst.


class TimelineRow(NamedTuple):
    label: str
    note: str
    true: list[list[float]]  # Spans, as a start and an end in seconds.
    predicted: list[list[float]]
    colour: str = ""


@dataclasses.dataclass(frozen=True)
class Saliency:
    curve: Sequence[tuple[float, int]]  # Seconds, and heights from 0 to 100.
    limits: tuple[float, float]  # The predicted scores at those two heights.
    ratings: Sequence[Sequence[float]]  # Each rated clip's start, end and mean rating.
    max_rating: float


@dataclasses.dataclass(frozen=True)
class ReportRow:
    """One record's row in the table, and the details that a click on it shows."""

    key: str
    words: Sequence[tuple[str, str | None]]  # The model's input sentence, with each word's colour.
    values: Sequence[float | None]  # One for each of the content's `columns`.
    breakdown: Mapping[str, float]  # From `metrics.breakdown`; empty if there are no labels.
    duration: float = 0.0
    timeline: Sequence[TimelineRow] = ()
    notes: Sequence[str] = ()
    saliency: Saliency | None = None
    clip: Mapping[str, Any] | None = None  # The embedded video and its boxes.
    command: str = ""  # The shell command that embeds the video, if it is not embedded.


class ReportContent(NamedTuple):
    kind: str  # "tubes" or "moments".
    scores: Mapping[str, Any]
    columns: Sequence[str]  # The first is the score that the breakdown explains.
    rows: Sequence[ReportRow]


@dataclasses.dataclass(frozen=True)
class ReportContext:
    """What is needed to build a report's rows, besides the evaluation itself."""

    skipped: Mapping[str, str]  # Why each unusable record was skipped.
    # The sentence that each record was given instead of its own, under `--swap-sentences`.
    swapped_sentences: Mapping[str, str] = dataclasses.field(default_factory=dict)
    shown: Collection[str] = ()  # The keys that `--show` asks to embed.
    command: Sequence[str] = ()  # The words of the command that rebuilds this report, if any does.

    def keys_to_embed(self, scores: Mapping[str, float]) -> set[str]:
        ranked = sorted(scores, key=lambda key: -scores[key])
        return {*ranked[:_NUM_EMBEDDED], *ranked[-_NUM_EMBEDDED:], *self.shown}

    def command_to_show(self, key: str) -> str:
        return shlex.join([*self.command, f"--show={key}"]) if self.command else ""

    def notes(self, key: str, sentence: str) -> list[str]:
        is_swapped = key in self.swapped_sentences
        return [f"The labels are for another sentence: {sentence}"] if is_swapped else []

    def skipped_row(self, key: str, sentence: str, columns: int) -> ReportRow:
        note = f"Unusable, so it scores zero: {self.skipped.get(key, 'it has no prediction.')}"
        breakdown = {"unusable records": 1.0}
        return ReportRow(key, [(sentence, None)], [0] * columns, breakdown, notes=[note])


def write(
    path: storage.Path,
    title: str,
    notes: Sequence[str],
    content: ReportContent,
    skipped: Mapping[str, str],
    history: curves.History,
) -> None:
    breakdowns = [row.breakdown for row in content.rows if row.breakdown]
    totals: dict[str, float] = collections.defaultdict(float)
    for breakdown in sorted(breakdowns, key=len, reverse=True):  # Unusable records come last.
        for cause, fraction in breakdown.items():
            totals[cause] += 100 * fraction / len(breakdowns)
    values: dict[str, Any] = {"title": title, "notes": notes, "skipped": skipped, "totals": totals}
    rows = [_to_json(row, content.columns[0]) for row in content.rows]
    values |= {"rows": rows, "charts": curves.charts(history), "credited": CREDITED_CAUSES}
    outputs.write(path, render("report.html", content=content, **values).encode(errors="replace"))


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template(template).render(**values)


def _to_json(row: ReportRow, score: str) -> dict[str, Any]:
    percents = {cause: round(100 * fraction, 1) for cause, fraction in row.breakdown.items()}
    lost = {cause: x for cause, x in percents.items() if x and cause not in CREDITED_CAUSES}
    _, wrong_words = CREDITED_CAUSES
    return vars(row) | {
        "saliency": row.saliency and vars(row.saliency),
        "points": _describe_points(row.breakdown, lost, score) if row.breakdown else "",
        "causes": [*lost, *([wrong_words] if row.breakdown.get(wrong_words) else [])],
        "main_error": max(lost, key=lost.__getitem__, default=""),
    }


def _describe_points(breakdown: Mapping[str, float], lost: Mapping[str, float], score: str) -> str:
    right, wrong = (100 * breakdown.get(cause, 0) for cause in CREDITED_CAUSES)
    scored = f"Scored {right + wrong:.1f} of 100 points of {score}"
    scored += f", {wrong:.1f} of them with wrong words" if wrong else ""
    losses = " · ".join(f"{cause} {points:.1f}" for cause, points in lost.items())
    return f"{scored}. Points lost: {losses or 'none'}."
