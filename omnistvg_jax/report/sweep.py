"""A sweep's table, and its plot of the validation score against the examples seen."""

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
from omnistvg_jax.report.run_scores import NON_FINITE_COUNTERS, describe_non_finite


@dataclasses.dataclass(frozen=True)
class SweepRun:
    case: str  # The name of the run's set of config overrides.
    seed: int
    metric: str
    curve: dict[int, dict[str, Any]]  # Validation scores by the number of examples seen.
    swapped: dict[str, Any]  # The final weights' scores when the sentences are swapped.
    trained: dict[str, Any]  # From metrics.json.

    @property
    def final(self) -> dict[str, Any]:
        return self.curve[max(self.curve)]


def write(folder: storage.Path, runs: Sequence[SweepRun]) -> None:
    columns = ["case", "seed", "examples", "sentences", *runs[0].final, *NON_FINITE_COUNTERS]
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    for run in runs:
        common = {"case": escape_formula(run.case), "seed": run.seed}
        common |= {name: run.trained[name] for name in NON_FINITE_COUNTERS}
        for examples, scores in run.curve.items():
            writer.writerow(common | {"examples": examples, "sentences": "own"} | scores)
        writer.writerow(common | {"examples": max(run.curve), "sentences": "swapped"} | run.swapped)
    outputs.write(folder / "sweep.csv", text.getvalue().encode())
    outputs.write(folder / "sweep.png", _plot(runs))


def table(runs: Sequence[SweepRun]) -> str:
    """Returns a Markdown table of each case's final scores: their mean and range over seeds."""

    def cell(scores: list[float | None]) -> str:
        if not (values := [score for score in scores if score is not None]):
            return "-"
        spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
        return f"{np.mean(values):.1f}{spread}"

    rows = []
    for case, seeds in _by_case(runs).items():
        row = {"case": case, "examples": max(seeds[0].curve)}
        row |= {name: cell([run.final[name] for run in seeds]) for name in seeds[0].final}
        row[f"{seeds[0].metric}, swapped"] = cell([run.swapped[run.metric] for run in seeds])
        non_finite = describe_non_finite(*(run.trained for run in seeds))
        rows.append(row | {"not finite": non_finite} if non_finite else row)
    return tabulate.tabulate(rows, "keys", "github", disable_numparse=True)


def _by_case(runs: Sequence[SweepRun]) -> dict[str, list[SweepRun]]:
    return {run.case: [other for other in runs if other.case == run.case] for run in runs}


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
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    return image.getvalue()
