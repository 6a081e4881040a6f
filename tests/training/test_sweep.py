import csv

import pytest
from PIL import Image

from omnistvg_jax import cli
from omnistvg_jax.core.errors import TerminatedError
from omnistvg_jax.report import sweep as sweep_report
from omnistvg_jax.training import sweep
from tests.training import runs


def command(shapes, workdir, *flags):
    fields = {"train__steps": 0, "train__epochs": 2}
    return ["sweep", *runs.train_command(shapes, workdir, **fields)[1:], *flags]


def test_a_sweep_tabulates_quality_against_examples_seen(shapes, tmp_path, capsys):
    flags = "--vary", "train.batch_size", "3", "6", "--seeds", "4", "--points", "2"
    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    assert "| train.batch_size=6 | 12 " in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert [(row["case"], row["seed"], row["examples"], row["sentences"]) for row in rows] == [
        (f"train.batch_size={size}", "4", *point)
        for size in (3, 6)
        for point in [("6", "own"), ("12", "own"), ("12", "swapped")]
    ]
    assert len(Image.open(tmp_path / "sweep.png").getcolors(10**6)) > 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary", "train.batch_size", "2", "0"], "train.batch_size"),
        (["--case", "wide", "model.widht=8"], "did you mean 'model.width'"),
        (["--seeds", "1", "1"], "listed twice"),
        (["--config.data.val_fraction=0"], "needs a validation split"),
    ],
)
def test_a_mistake_in_any_run_is_found_before_the_first(shapes, tmp_path, flags, message, capsys):
    assert cli.main(command(shapes, tmp_path, *flags)) == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def statuses(folder):
    rows = csv.DictReader((folder / "sweep.csv").read_text().splitlines())
    return {(row["case"], row["seed"]): (row["status"], row["error"]) for row in rows}


def test_failed_and_diverged_runs_are_recorded_and_only_the_failed_are_tried_again(
    shapes, tmp_path, monkeypatch, capsys
):
    flags = ["--case", "broken", "optimizer.part_rates.text=0", "--case", "good", "--points", "1"]
    flags += ["--case", "wild", "optimizer.weight_decay=1e30", "train.max_skipped=1"]
    trained, train = [], sweep.train

    def failing_once(config, workdir, options):
        trained.append(workdir.path.parent.name)
        if trained == ["broken"]:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory.")
        return train(config, workdir, options)

    monkeypatch.setattr(sweep, "train", failing_once)
    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    header, _, broken, good, wild, *_ = capsys.readouterr().out.splitlines()
    assert header.split("|")[-2].strip() == "not finished" and "| 12 " in good
    assert "seed 0 failed" in broken and "seed 0 diverged" in wild
    found = statuses(tmp_path)
    assert found["broken", "0"] == ("failed", "RESOURCE_EXHAUSTED: Out of memory")
    assert found["good", "0"] == ("finished", "")
    assert found["wild", "0"][0] == "diverged" and "not finite" in found["wild", "0"][1]

    assert cli.main(command(shapes, tmp_path, *flags)) == 0
    assert trained == ["broken", "good", "wild", "broken"]
    assert statuses(tmp_path) == found | {("broken", "0"): ("finished", "")}

    table = (tmp_path / "sweep.csv").read_text()
    assert cli.main(command(shapes, tmp_path, *flags[3:7], "--config.loss.l1_weight=9")) == 1
    assert "holds a run with another config" in capsys.readouterr().err
    assert (tmp_path / "sweep.csv").read_text() == table


def test_two_processes_claim_each_run_once(shapes, tmp_path, monkeypatch):
    """The second starts and ends while the first is in its second run."""
    arguments, trained = command(shapes, tmp_path, "--seeds", "0", "1", "2", "3"), []

    def train_and_score(attempt, options):
        trained.append(seed := attempt.config.seed)
        if seed == 1:
            assert cli.main([*arguments, "--config.train.accumulate=3"]) == 0
            assert [seed for _, seed in statuses(tmp_path)] == ["0", "2", "3"]
        if seed == 2:
            raise OSError("No space left on device")
        return sweep_report.SweepRun(*attempt.key, "m", {1: {"m": seed}}, {"m": 0}, {})

    monkeypatch.setattr(sweep._Attempt, "_train_and_score", train_and_score)
    assert cli.main(arguments) == 0
    assert trained == [0, 1, 2, 3]
    found = [status for status, _ in statuses(tmp_path).values()]
    assert found == ["finished", "finished", "failed", "finished"]


def test_a_sweep_fails_if_every_run_does(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "train", lambda *_: 1 / 0)
    assert cli.main(command(shapes, tmp_path)) == 1
    assert "error: No run of the sweep finished" in capsys.readouterr().err
    assert statuses(tmp_path) == {("default", "0"): ("failed", "division by zero")}


def test_a_signal_stops_the_sweep_and_frees_its_run(shapes, tmp_path, monkeypatch):
    def stopped(*_):
        raise TerminatedError("Saved step 1 on SIGTERM.")

    monkeypatch.setattr(sweep, "train", stopped)
    assert cli.main(command(shapes, tmp_path, "--seeds", "0", "1")) == 143
    assert not any(tmp_path.iterdir())
