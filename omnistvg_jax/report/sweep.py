"""A sweep's table, and its plot of the validation score against the examples seen."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, Literal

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
    status: Literal["finished", "diverged", "failed"] = "finished"
    error: str = ""
    # The noise scale's two parts and "videos_per_second" in the run's second half, and "devices".
    averages: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def final(self) -> dict[str, Any]:
        return self.curve[max(self.curve)]


def write(folder: storage.Path, runs: Sequence[SweepRun]) -> None:
    scores = dict.fromkeys(name for run in runs for x in run.curve.values() for name in x)
    columns = ["case", "seed", "examples", "sentences", *scores, *NON_FINITE_COUNTERS]
    writer = csv.DictWriter(text := io.StringIO(), [*columns, "status", "error"])
    writer.writeheader()
    for run in runs:
        common = {"case": escape_formula(run.case), "seed": run.seed, "status": run.status}
        common |= {name: run.trained.get(name) for name in NON_FINITE_COUNTERS}
        for examples, own in run.curve.items():
            writer.writerow(common | {"examples": examples, "sentences": "own"} | own)
        if run.status == "finished":
            control = {"examples": max(run.curve), "sentences": "swapped"} | run.swapped
            writer.writerow(common | control)
        else:
            writer.writerow(common | {"error": escape_formula(run.error)})
    outputs.write(folder / "sweep.csv", text.getvalue().encode())
    outputs.write(folder / "sweep.png", _plot(runs))


def table(runs: Sequence[SweepRun]) -> str:
    """Returns a Markdown table of each case's final scores: their mean and range over seeds."""

    def cell(scores: list[float | None]) -> str:
        if not (values := [score for score in scores if score is not None]):
            return "-"
        spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
        return f"{np.mean(values):.1f}{spread}"

    rows: list[dict[str, Any]] = []
    for case, all_seeds in _by_case(runs).items():
        row: dict[str, Any] = {"case": case}
        if seeds := [run for run in all_seeds if run.status == "finished"]:
            row["examples"] = max(seeds[0].curve)
            row |= {name: cell([run.final[name] for run in seeds]) for name in seeds[0].final}
            row[f"{seeds[0].metric}, swapped"] = cell([run.swapped[run.metric] for run in seeds])
        failures = (f"seed {x.seed} {x.status}" for x in all_seeds if x.status != "finished")
        notes = {"not finite": describe_non_finite(*(run.trained for run in seeds))}
        notes["not finished"] = ", ".join(failures)
        rows.append(row | {name: note for name, note in notes.items() if note})
    # The first row decides the order of the columns, and a failed case has few of them.
    columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    rows = [{name: row.get(name, "") for name in columns} for row in rows]
    return tabulate.tabulate(rows, "keys", "github", disable_numparse=True)


def _by_case(runs: Sequence[SweepRun]) -> dict[str, list[SweepRun]]:
    return {run.case: [other for other in runs if other.case == run.case] for run in runs}


def _plot(runs: Sequence[SweepRun]) -> bytes:
    figure, metric = Figure(figsize=(7, 4), layout="constrained"), runs[0].metric
    axes, lines = figure.subplots(), []
    cases = _by_case([run for run in runs if run.status == "finished"])
    # A run that diverged has a line of its own, so that it does not cut its case's mean short.
    diverged = (run for run in runs if run.status == "diverged" and run.curve)
    cases |= {f"{run.case}, seed {run.seed} (diverged)": [run] for run in diverged}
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
