"""A video whose loss is not finite is left out, and the rest of its batch is learned from."""

import chex
import jax
import numpy as np
import pytest

from omnistvg_jax import cli, settings, tasks
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.training import nonfinite
from omnistvg_jax.training import state as states
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep
from tests import helpers
from tests.training import runs


@pytest.mark.parametrize(("size", "bad"), [(2, {0}), (32, {5}), (1024, {0, 77, 900}), (7, set())])
@pytest.mark.parametrize("suspects", ["right", "none", "all"])
def test_exactly_the_bad_videos_are_found(size, bad, suspects):
    named = {"right": sorted(bad), "none": [], "all": list(range(size))}[suspects]
    assert nonfinite.find_finite_videos(size, named, bad.isdisjoint) == set(range(size)) - bad


def test_weights_that_have_diverged_cost_a_bounded_search():
    trials = []
    assert not nonfinite.find_finite_videos(
        4096, list(range(4096)), lambda kept: trials.append(kept) and False
    )
    assert len(trials) < 110


def test_a_loss_that_compares_videos_gives_the_step_of_the_others(monkeypatch):
    fields = {"data.generated_videos": "200", "train.batch_size": "4", "model.input_dropout": "0"}
    fields |= {"model.width": "8", "model.heads": "1", "matcher": "device"}
    fields |= {f"model.{name}layers": "1" for name in ("cross_", "encoder_", "regions.")}
    config = settings.override(settings.load("rgtr:demo"), fields)
    task = tasks.for_config(config).fitted(split := helpers.open_split(config, "train"))
    loader, devices, example = Loader(task, split), Devices(), Loader.example
    step = TrainStep(task.model, optimizer := Optimizer(task.config.optimizer, 10, 4), devices)
    trained, frozen = map(helpers.noise_like, states.shapes(task.model))

    def report(step, params, videos, explanation):
        reports.append((step, videos, explanation))

    def run(indices, pad_with=0):
        state, indices = (
            states.start(devices.put(trained), optimizer, devices),
            np.array([indices], np.int32),
        )
        run_step = nonfinite.StepRunner(step, loader, devices, indices, devices.put(frozen), report)
        state, result = run_step(state, 0, loader.batches(0, 1, indices, pad_with))
        return jax.device_get(state), result

    def spoiled(loader, number, index, frames):
        batch = example(loader, number, index, frames)
        clips = batch.inputs.clips * (np.nan if index == 2 else 1)
        return batch.replace(inputs=batch.inputs.replace(clips=clips))

    reports = []
    expected, _ = run([0, 1, -1, 3], pad_with=3)
    monkeypatch.setattr(Loader, "example", spoiled)
    state, result = run([0, 1, 2, 3])
    assert result.dropped == [2] and result.metrics.applied and state.step == 1
    chex.assert_trees_all_close(state.optimizer, expected.optimizer, atol=1e-7)
    assert reports[0][:2] == (1, [2]) and "NaN or infinity, in inputs.clips" in reports[0][2]


def test_the_count_appears_in_every_result(shapes, tmp_path, monkeypatch, capsys):
    helpers.spoil_labels(monkeypatch, "train-00002")
    fields = {"data.val_fraction": 0, "train.then_evaluate": True}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 0
    printed, last = capsys.readouterr(), helpers.read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (last["skipped_steps"], last["dropped_videos"]) == (0, 15)  # 40 * 3 / 8
    assert "loss/boxes" in printed.err and printed.err.count("not finite: train-00002.mp4\n") == 1
    assert cli.main(["compare", str(tmp_path)]) == 0
    for result in (
        printed.out,
        capsys.readouterr().out,
        (tmp_path / "eval/report.html").read_text(),
    ):
        assert "15 examples left out" in result


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (
            ("train-00001", "train-00002", "train-00003"),
            "more than the fraction data.max_skipped=0.2",
        ),
        (("train",), "3 steps in a row, up to step 3. The videos: train-0"),
    ],
)
def test_too_many_stop_the_run(shapes, tmp_path, monkeypatch, capsys, spoiled, message):
    helpers.spoil_labels(monkeypatch, *spoiled)
    fields = {"data.val_fraction": 0, "train.max_skipped": 3}
    assert cli.main(runs.train_command(shapes, tmp_path, **fields)) == 1
    assert message in capsys.readouterr().err and message in (tmp_path / "train.log").read_text()
