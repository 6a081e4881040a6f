"""The fit, the advice and the page of a scaling experiment, on made-up runs."""

import json

import numpy as np
import pytest

from omnistvg_jax.report import scaling
from omnistvg_jax.report.scaling_fit import fit_critical_batch
from omnistvg_jax.report.scaling_results import BatchResult, CaseResult, RateRun, ScalingResults
from omnistvg_jax.report.sweep import SweepRun

BATCHES = 16, 64, 256, 1024


def rate_run(batch_size, scores, seed=0, **fields):
    """The target is 50."""
    curve = {batch_size * step: {"m": score} for step, score in scores.items()}
    return RateRun(batch_size, 1.0, 50, SweepRun("", seed, "m", curve, {"m": 7}, {}, **fields))


def batch_result(batch_size, steps):
    """A step takes 0.64 s, and 0.01 s more for each example on one of the two devices."""
    averages = {"videos_per_second": batch_size / (0.64 + 0.01 * batch_size / 2), "devices": 2}
    averages |= {"noise/variance": 600, "noise/squared_gradient": 3}
    run = rate_run(batch_size, {1: 0, steps: 50}, averages=averages)
    return BatchResult(batch_size, 1e-3, [run])


def test_the_interval_holds_the_true_critical_batch_in_95_of_100_experiments():
    rng, held, widths = np.random.default_rng(0), [], []
    for _ in range(400):
        fit = fit_critical_batch({b: (1 + 100 / b) * rng.lognormal(3, 0.05) for b in BATCHES})
        held.append(fit.low < 100 < fit.high)
        widths.append(fit.high / fit.low)
    assert 0.92 < np.mean(held) < 0.98 and np.median(widths) < 2.5


def test_batches_on_one_side_of_the_critical_one_give_only_a_bound():
    perfect = fit_critical_batch({16: 1000, 64: 240, 256: 63, 1024: 15})
    assert perfect.size is None is perfect.high and perfect.low > 1024
    flat = fit_critical_batch({16: 99, 64: 101, 256: 99, 1024: 102})
    assert flat.size is None is flat.low and flat.high < 16
    assert fit_critical_batch({16: 100, 64: 50}) is None
    noisy = fit_critical_batch({256: 24.8, 512: 28.9, 1024: 18.9})
    assert noisy.size is noisy.low is noisy.high is None


def test_the_steps_are_interpolated_at_the_first_crossing():
    assert rate_run(8, {4: 10, 10: 40, 20: 80, 30: 20, 40: 90}).steps == 12.5
    assert rate_run(8, {4: 10, 10: 49.9}).steps is None


def test_the_advised_batch_grows_with_the_devices():
    case = CaseResult("", [batch_result(b, 16 + 16 * 256 // b) for b in BATCHES])
    assert case.critical_batch.size == pytest.approx(256, rel=0.01)
    assert case.critical_batch.min_steps == pytest.approx(16, rel=0.01)
    assert [case.advise(devices).batch_size for devices in (1, 8, 64)] == [64, 256, 1024]
    assert case.advise(8).hours == pytest.approx(32 * (0.64 + 0.32) / 3600)
    assert case.advise(1024).hours == pytest.approx(20 * (0.64 + 0.08) / 3600)
    assert case.advise(2048) is None


def test_what_was_not_measured_is_said_and_names_stay_text(tmp_path):
    reached, missed = rate_run(32, {4: 0, 8: 60}), rate_run(32, {4: 0, 8: 41.25}, seed=5)
    batches = [
        batch_result(16, 100),
        BatchResult(32, 1e-3, [reached], [missed]),
        BatchResult(64, 1e-3, [rate_run(64, {4: 0, 100: 44})]),
        BatchResult(128, 1e-3, [rate_run(128, {4: 55})]),
        BatchResult(256, 1e-3, [rate_run(256, {}, status="diverged")]),
        BatchResult(512, 1e-3, [rate_run(512, {}, status="failed", error="<i>Full</i>")]),
        BatchResult(1024, 1e-3, [], is_complete=False),
    ]
    cases = [CaseResult("<script>$\\x$", batches), CaseResult("empty", batches[-1:])]
    scaling.write(tmp_path, results := ScalingResults("c", "m", 50, "cpu", [8], cases))
    page = (tmp_path / "scaling.html").read_text()
    for sentence in (
        "a fit needs 3 batch sizes that reach the target, and there are 1.",
        "The median noise scale of the batch sizes is 200.",
        "Batch 32 is left out: the target was not reached with seed 5.",
        "no rate reached the target in 6,400 examples, and the best score was 44.0.",
        "Batch 128 is left out: the first validation had already reached the target",
        "Batch 256 is left out: every run diverged.",
        "Batch 512 is left out: a run failed: ",
        "Batch 1,024 is left out: its runs are not finished.",
        "At batch 16 the best rate is at an end of those tried",
        "There is no advice for 8 devices.",
    ):
        assert sentence in page and sentence in scaling.format_text(results)
    assert "<i>" not in page and "&lt;script&gt;" in page and "http" not in page
    stored = json.loads((tmp_path / "scaling.json").read_text())
    assert stored["format_version"] == 1 and stored["cases"][0]["critical_batch"] is None
    assert ["steps" in batch for batch in stored["cases"][0]["batches"]] == [True] + [False] * 6
