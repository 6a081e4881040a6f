"""`omnistvg scaling`, mostly with a trainer whose critical batch and best rates are known."""

import json
import math

import chex
import pytest

from omnistvg_jax import cli
from omnistvg_jax.report.history import read_history
from omnistvg_jax.report.sweep import SweepRun
from omnistvg_jax.training import parallel, sweep
from omnistvg_jax.training.goal import Goal
from omnistvg_jax.training.meter import NonFiniteError
from tests import helpers
from tests.training import runs
from tests.training.test_resuming import saved_arrays


def command(shapes, workdir, *flags, name="scaling", **fields):
    return [name, *runs.train_command(shapes, workdir, **fields)[1:], *map(str, flags)]


def results(folder):
    [case] = json.loads((folder / "scaling.json").read_text())["cases"]
    return case | {"batches": {batch["batch_size"]: batch for batch in case["batches"]}}


@pytest.fixture
def trained(monkeypatch):
    """The list of runs. The score rises by 50 in `10 * (1 + 16 / batch)` steps at the best rate."""
    calls = []

    def train_and_score(attempt, options):
        config, goal = attempt.config, options.goal
        size, factor = config.train.batch_size, config.optimizer.rate_factor
        last = goal.last_step if goal else config.train.steps
        calls.append((size, factor, config.seed, last))
        if factor >= 2:
            raise NonFiniteError("Too fast.")
        if size == 128:
            raise RuntimeError("Out of memory.")
        best_factor = 0.25 if size < 16 else 1
        needed = 10 * (1 + 16 / size) * (1 + abs(math.log2(factor / best_factor)))
        curve = {size * step: {"m_vIoU": 50 * step / needed} for step in (1, last)}
        return SweepRun(*attempt.key, "m_vIoU", curve, {"m_vIoU": 3}, {})

    monkeypatch.setattr(sweep._Attempt, "_train_and_score", train_and_score)
    return calls


def test_the_experiment_finds_the_known_rates_and_critical_batch(shapes, tmp_path, trained, capsys):
    flags = "--batches", 8, 32, 64, 128, "--target", 50, "--budget", 6400, "--seeds", 3, 4
    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    printed = capsys.readouterr().out
    assert "The critical batch size is 16 " in printed
    assert "Batch 128 is left out: a run failed: Out of memory." in printed
    batches = results(tmp_path)["batches"]
    found = [(batches[size]["rate_factor"], batches[size]["steps"]) for size in (8, 32, 64)]
    assert found == [(0.25, pytest.approx(30)), (1, pytest.approx(15)), (1, pytest.approx(12.5))]
    # Each later rate may take only as many steps as the best so far. The second seed has no limit.
    tuning = [(1, 3, 800), (0.5, 3, 90), (0.25, 3, 60), (0.125, 3, 30)]
    assert [call[1:] for call in trained if call[0] == 8] == [*tuning, (0.25, 4, 800)]
    assert [call[1] for call in trained if call[0] == 32] == [2, 1, 0.5, 1]  # The first diverges.

    trained.clear()
    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    assert capsys.readouterr().out == printed and [call[0] for call in trained] == [128]


def test_the_search_can_start_from_the_configs_rate(shapes, tmp_path, trained):
    flags = "--batches", 64, "--target", 50, "--budget", 6400, "--start-power", 0
    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    assert [call[1] for call in trained] == [1, 0.5, 2]


def test_the_default_target_comes_from_the_configs_own_run(shapes, tmp_path, trained, capsys):
    assert (
        cli.main(command(shapes, tmp_path, "--batches", 16, "--rates", 1, train__batch_size=16))
        == 0
    )
    assert trained == [(16, 1, 0, 40), (16, 1, 0, 160)]
    assert "The target is a validation m_vIoU of 90." in capsys.readouterr().out


def test_a_second_process_takes_the_batch_sizes_that_are_free(
    shapes, tmp_path, trained, monkeypatch
):
    arguments = command(shapes, tmp_path, "--batches", 16, 32, "--target", 50, "--budget", 6400)
    train_and_score = sweep._Attempt._train_and_score

    def starting_another(attempt, options):
        monkeypatch.setattr(sweep._Attempt, "_train_and_score", train_and_score)
        assert cli.main(arguments) == 0
        assert results(tmp_path)["batches"][16]["problem"] == "its runs are not finished"
        return train_and_score(attempt, options)

    monkeypatch.setattr(sweep._Attempt, "_train_and_score", starting_another)
    assert cli.main(arguments) == 0
    assert [call[0] for call in trained] == [32] * 3 + [16] * 3
    assert not any(batch["problem"] for batch in results(tmp_path)["batches"].values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batches", 2, 8, "--config.train.accumulate=3"], "accumulate must be from 1 to 2"),
        (["--case", "a", "--case", "b", "train.best_by=m_tIoU"], "the same train.best_by"),
        (["--case", "a", "--case", "b", "seed=1"], "Pass --seeds"),
        (["--config.train.double_batch_at=9"], "unset train.double_batch_at"),
        (["--config.data.val_fraction=0"], "needs a validation split"),
    ],
)
def test_a_mistake_is_found_before_the_first_run(shapes, tmp_path, flags, message, capsys):
    assert cli.main(command(shapes, tmp_path, *flags)) == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_validations_are_evenly_spaced_in_the_logarithm_of_the_step():
    assert list(filter(Goal(0, 0, 2).validates_after, range(1, 40))) == [4, 6, 8, 12, 16, 23, 32]


def test_a_real_run_ends_at_its_target_or_its_budget(shapes, tmp_path):
    flags = "--batches", 3, "--rates", 1, "--budget", 27, "--points", 1
    for target, steps in (0, [4]), (100, [4, 8, 9]):  # The higher target continues the same run.
        assert cli.main(command(shapes, tmp_path, *flags, "--target", target)) == 0
        [workdir] = tmp_path.glob("*/seed=0")
        assert [row["step"] for row in read_history(workdir) if "val/m_vIoU" in row] == steps
        assert runs.saved_steps(workdir)[-1] == steps[-1]
    assert "no rate reached the target in 27 examples" in results(tmp_path)["batches"][3]["problem"]


def test_runs_that_share_their_programs_train_as_they_would_alone(shapes, tmp_path, monkeypatch):
    helpers.spy(monkeypatch, parallel.TrainStep, "__init__", built := [])
    flags = "--vary", "optimizer.rate_factor", 1, 3, "--seeds", 0, 1, "--points", 1
    assert cli.main(command(shapes, tmp_path, *flags, name="sweep", train__steps=3)) == 0
    assert len(built) == 1
    # A power of two scales the rate without any rounding.
    fields = {"train.steps": 3, "seed": 1, "optimizer.rate_factor": 1.5}
    fields |= {"optimizer.learning_rate": 2e-3}
    assert cli.main(runs.train_command(shapes, tmp_path / "alone", **fields)) == 0
    shared = saved_arrays(tmp_path / "optimizer.rate_factor=3/seed=1")
    chex.assert_trees_all_equal(shared, saved_arrays(tmp_path / "alone"))
