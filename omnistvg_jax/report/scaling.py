"""Writes a scaling experiment's page, plot and JSON file, and formats it for the terminal."""

import base64
import dataclasses
import statistics
from typing import Any

import tabulate

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.report import document, scaling_fit, scaling_plot
from omnistvg_jax.report.scaling_results import BatchResult, CaseResult, RateRun, ScalingResults

FORMAT_VERSION = 1
Table = list[dict[str, str]]


@dataclasses.dataclass(frozen=True)
class _Section:
    name: str
    batches: Table
    findings: list[str]
    advice: Table
    runs: Table


def write(folder: storage.Path, results: ScalingResults) -> None:
    content = {"format_version": FORMAT_VERSION, **vars(results)}
    content["cases"] = [_case_json(case, results) for case in results.cases]
    outputs.write(folder / "scaling.json", storage.to_json(content))
    outputs.write(folder / "scaling.png", plot := scaling_plot.draw(results))
    page = document.render(
        "scaling.html",
        title=f"Batch size for {results.config}",
        notes=[_describe_target(results)],
        plot=base64.b64encode(plot).decode(),
        sections=[_section(case, results) for case in results.cases],
        advice_note=_describe_advice(results),
    )
    outputs.write(folder / "scaling.html", page.encode(errors="replace"))


def format_text(results: ScalingResults) -> str:
    def table(rows: Table) -> str:
        return tabulate.tabulate(rows, "keys", "github", disable_numparse=True)

    blocks = [_describe_target(results)]
    for section in (sections := [_section(case, results) for case in results.cases]):
        blocks += [f"{section.name}:"] * (len(sections) > 1)
        blocks += [table(section.batches), "\n".join(section.findings), table(section.advice)]
    blocks += [_describe_advice(results)] * any(section.advice for section in sections)
    return "\n\n".join(filter(None, blocks))


def _describe_target(results: ScalingResults) -> str:
    return (
        f"The target is a validation {results.metric} of {results.target:g}. Steps are geometric "
        "means over the seeds, and the control gives each video another video's sentence."
    )


def _describe_advice(results: ScalingResults) -> str:
    return (
        f"The hours are a prediction for this kind of device ({results.device_kind}). "
        "They leave out validation, compilation and the communication between more devices."
    )


def _section(case: CaseResult, results: ScalingResults) -> _Section:
    findings = [_describe_fit(case), *_describe_noise(case)]
    findings += [
        f"Batch {x.batch_size:,} is left out: {x.problem}." for x in case.batches if x.problem
    ]
    findings += [
        f"At batch {x.batch_size:,} the best rate is at an end of those tried, so raise --rates."
        for x in case.measured
        if not x.is_bracketed
    ]
    advice = {count: case.advise(count) for count in results.device_counts}
    if missing := [str(count) for count, found in advice.items() if not found]:
        findings.append(
            f"There is no advice for {', '.join(missing)} devices. It needs two measured batch "
            "sizes, and one that gives each device an example."
        )
    advice_rows = [
        {
            "devices": f"{x.devices:,}",
            "batch": f"{x.batch_size:,}",
            "learning rate": f"{x.learning_rate:.3g}",
            "rate_factor": f"{x.rate_factor:g}",
            "hours": f"{x.hours:.3g}",
        }
        for x in filter(None, advice.values())
    ]
    runs = [_run_row(run) for batch in case.batches for run in (*batch.tuning, *batch.repeats)]
    return _Section(case.name, list(map(_batch_row, case.measured)), findings, advice_rows, runs)


def _describe_fit(case: CaseResult) -> str:
    if not (fit := case.critical_batch):
        return (
            f"There is no critical batch size: a fit needs {scaling_fit.MIN_BATCH_SIZES} batch "
            f"sizes that reach the target, and there are {len(case.measured)}."
        )
    if fit.low and fit.high:
        interval = f"{_size(fit.low)} to {_size(fit.high)}"
    elif bound := fit.low or fit.high:
        interval = f"{_size(bound)} or {'more' if fit.low else 'less'}"
    else:
        interval = "unbounded"
    if not fit.size:
        return f"These batch sizes do not locate the critical one (95% interval: {interval})."
    is_inside = case.measured[0].batch_size <= fit.size <= case.measured[-1].batch_size
    caveat = "" if is_inside else " That is outside the measured batch sizes."
    if len(case.measured) == scaling_fit.MIN_BATCH_SIZES:
        caveat += " With so few batch sizes, the interval may be narrow by chance."
    return f"The critical batch size is {_size(fit.size)} (95% interval: {interval}).{caveat}"


def _describe_noise(case: CaseResult) -> list[str]:
    if not (scales := [x.noise_scale for x in case.measured if x.noise_scale]):
        return ["The noise scale is unknown. Lower train.statistics_every."] * bool(case.measured)
    median, fit = statistics.median(scales), case.critical_batch
    ratio = f", {median / fit.size:.2g} times the critical one" if fit and fit.size else ""
    return [f"The median noise scale of the batch sizes is {_size(median)}{ratio}."]


def _size(examples: float) -> str:
    return f"{examples:,.0f}" if examples >= 10 else f"{examples:.2g}"


def _batch_row(batch: BatchResult) -> dict[str, str]:
    controls = [x.run.swapped[x.run.metric] for x in batch.seeds if x.run.swapped]
    return {
        "batch": f"{batch.batch_size:,}",
        "learning rate": f"{batch.rate:.3g}",
        "steps": f"{batch.steps:,.1f}",
        "by seed": ", ".join(f"{run.steps:.1f}" for run in batch.seeds),
        "examples": f"{batch.steps * batch.batch_size:,.0f}",
        "noise scale": _size(batch.noise_scale) if batch.noise_scale else "-",
        "control": f"{statistics.mean(controls):.1f}" if controls else "-",
    }


def _run_row(one: RateRun) -> dict[str, str]:
    run, last = one.run, max(one.scores, default=None)
    outcome = "reached the target" if one.steps is not None else "stopped"
    return {
        "batch": f"{one.batch_size:,}",
        "rate_factor": f"{one.rate_factor:g}",
        "seed": str(run.seed),
        "steps to the target": "-" if one.steps is None else f"{one.steps:,.1f}",
        "last validation": "-" if last is None else f"{one.scores[last]:.1f} at step {last:,}",
        "control": f"{run.swapped[run.metric]:.1f}" if run.swapped else "-",
        "outcome": outcome if run.status == "finished" else f"{run.status}: {run.error}",
    }


def _case_json(case: CaseResult, results: ScalingResults) -> dict[str, Any]:
    def run_json(one: RateRun) -> dict[str, Any]:
        about = {name: getattr(one.run, name) for name in ("seed", "status", "error")}
        scores = {"scores": one.scores, "control": one.run.swapped.get(one.run.metric)}
        return {"rate_factor": one.rate_factor, "steps": one.steps, **about, **scores}

    def batch_json(batch: BatchResult) -> dict[str, Any]:
        content = {"batch_size": batch.batch_size, "problem": batch.problem}
        if not batch.problem:
            content |= {"learning_rate": batch.rate, "rate_factor": batch.best.rate_factor}
            content |= {"steps": batch.steps, "noise_scale": batch.noise_scale}
        return content | {"runs": list(map(run_json, (*batch.tuning, *batch.repeats)))}

    return {
        "name": case.name,
        "critical_batch": case.critical_batch and vars(case.critical_batch),
        "advice": [vars(x) for count in results.device_counts if (x := case.advise(count))],
        "batches": list(map(batch_json, case.batches)),
    }
