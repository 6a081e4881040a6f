"""Plots a scaling experiment's steps, examples, rates and noise scale against the batch size."""

import io

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from omnistvg_jax.report.scaling_results import CaseResult, ScalingResults

_GUIDE = {"color": "0.45", "linewidth": 1}


def draw(results: ScalingResults) -> bytes:
    """Returns a PNG. The rules of thumb start from the first case's smallest measured batch."""
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    steps, examples, rates, _ = panels = figure.subplots(2, 2).ravel()
    sizes = [batch.batch_size for batch in results.cases[0].batches]
    span = np.geomspace(sizes[0] / 1.2, sizes[-1] * 1.2)
    for index, case in enumerate(results.cases):
        _draw_case(case, f"C{index % 10}", span, *panels)
    if first := next((case.measured[0] for case in results.cases if case.measured), None):
        ratio = span / first.batch_size
        steps.plot(span, first.steps / ratio, "--", label="perfect scaling", **_GUIDE)
        examples.axhline(first.steps * first.batch_size, linestyle="--", **_GUIDE)
        rates.plot(span, first.rate * ratio, "--", label="linear rule", **_GUIDE)
        rates.plot(span, first.rate * ratio**0.5, ":", label="square-root rule", **_GUIDE)
    goal = f"{results.metric} {results.target:g}"
    titles = f"steps to {goal}", f"examples to {goal}", "best learning rate", "noise scale"
    for axes, title in zip(panels, titles, strict=True):
        _label(axes, title, sizes)
        axes.set_xlim(span[0], span[-1])
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    return image.getvalue()


def _draw_case(case: CaseResult, colour: str, span: np.ndarray, *panels: Axes) -> None:
    steps, examples, rates, noise = panels
    if not case.measured:
        return
    sizes = np.array([batch.batch_size for batch in case.measured])
    means = np.array([batch.steps for batch in case.measured])
    seeds = np.array([(run.batch_size, run.steps) for x in case.measured for run in x.seeds])
    # A leading space keeps Matplotlib from hiding a name that starts with an underscore.
    steps.plot(sizes, means, "o", color=colour, label=f" {case.name}")
    examples.plot(sizes, means * sizes, "o", color=colour)
    steps.plot(*seeds.T, "_", color=colour)
    examples.plot(seeds[:, 0], seeds.prod(1), "_", color=colour)
    rates.plot(sizes, [batch.rate for batch in case.measured], "o-", color=colour)
    if scales := {x.batch_size: x.noise_scale for x in case.measured if x.noise_scale}:
        noise.plot(list(scales), list(scales.values()), "o-", color=colour)
    if (fit := case.critical_batch) and fit.size and fit.min_steps:
        fitted = fit.min_steps * (1 + fit.size / span)
        steps.plot(span, fitted, color=colour, linewidth=1)
        examples.plot(span, fitted * span, color=colour, linewidth=1)
        noise.axhline(fit.size, color=colour, linestyle="--", label=f"critical batch, {case.name}")
        if fit.low and fit.high:
            noise.axhspan(fit.low, fit.high, color=colour, alpha=0.12, linewidth=0)


def _label(axes: Axes, title: str, sizes: list[int]) -> None:
    axes.set(xscale="log", xlabel="batch size")
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    if axes.lines:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
    else:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
    axes.minorticks_off()
    if axes.get_legend_handles_labels()[0]:
        for label in axes.legend(fontsize="small").get_texts():
            label.set_parse_math(False)
