"""A sweep's table, and its plot of quality against examples seen."""

import collections
import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import tabulate
from matplotlib.figure import Figure

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.formats.box_table import escape_formula
from omnistvg_jax.report import run_scores


@dataclasses.dataclass(frozen=True)
class SweepRun:
    case: str
    seed: int
    metric: str
    curve: dict[int, dict[str, Any]]  # Validation scores by the number of examples seen.
    swapped: dict[str, Any]  # The last weights' scores with the wrong sentences.
    trained: dict[str, Any]  # As metrics.json holds it.

    @property
    def final(self) -> dict[str, Any]:
        return self.curve[max(self.curve)]


def write(folder: storage.Path, runs: Sequence[SweepRun]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(
        text,
        ["case", "seed", "examples", "sentences", *runs[0].final, *run_scores.NON_FINITE_COUNTERS],
    )
    writer.writeheader()
    for run in runs:
        rows = [(examples, "own", scores) for examples, scores in run.curve.items()]
        lost = {name: run.trained[name] for name in run_scores.NON_FINITE_COUNTERS}
        for examples, sentences, scores in [*rows, (max(run.curve), "swapped", run.swapped)]:
            about = {"case": escape_formula(run.case), "seed": run.seed, "examples": examples}
            writer.writerow(about | {"sentences": sentences} | scores | lost)
    outputs.write(folder / "sweep.csv", text.getvalue().encode())
    outputs.write(folder / "sweep.png", _plot(runs))


def table(runs: Sequence[SweepRun]) -> str:
    """Returns, in Markdown, each case's final scores: the mean and, over seeds, the range."""

    def cell(scores: list[float | None]) -> str:
        if not (values := [score for score in scores if score is not None]):
            return "-"
        spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
        return f"{np.mean(values):.1f}{spread}"

    rows = [
        {
            "case": case,
            "examples": max(seeds[0].curve),
            **{name: cell([run.final[name] for run in seeds]) for name in seeds[0].final},
            f"{seeds[0].metric}, swapped": cell([run.swapped[run.metric] for run in seeds]),
        }
        | (
            {"not finite": lost}
            if (lost := run_scores.describe_non_finite(*(run.trained for run in seeds)))
            else {}
        )
        for case, seeds in _by_case(runs).items()
    ]
    return tabulate.tabulate(rows, "keys", "github", disable_numparse=True)


def _by_case(runs: Sequence[SweepRun]) -> dict[str, list[SweepRun]]:
    cases = collections.defaultdict(list)
    for run in runs:
        cases[run.case].append(run)
    return cases


def _plot(runs: Sequence[SweepRun]) -> bytes:
    figure, metric = Figure(figsize=(7, 4), layout="constrained"), runs[0].metric
    axes, cases, lines = figure.subplots(), _by_case(runs), []
    for seeds in cases.values():
        examples = list(seeds[0].curve)
        scores = np.array([[run.curve[n][metric] for n in examples] for run in seeds])
        lines += axes.plot(examples, scores.mean(0), marker="o", markersize=4)
        colour = lines[-1].get_color()
        axes.fill_between(examples, scores.min(0), scores.max(0), color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="examples seen", ylabel=f"validation {metric}", xlim=(0, None), ylim=(0, None))
    for label in axes.legend(lines, list(cases), fontsize="small").get_texts():
        label.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()
