import json
import pathlib
import shutil
import subprocess
import sys

import pytest

from omnistvg_jax import cli
from omnistvg_jax.report.history import read_history
from tests import helpers

ROOT = pathlib.Path(__file__).parents[2]


def test_a_run_learns_and_logs(run):
    history = read_history(run)
    assert [row["step"] for row in history] == list(range(5, 41, 5))
    assert history[-1]["loss"] < 0.9 * history[0]["loss"]
    assert [row["step"] for row in history if "val/m_vIoU" in row] == [20, 40]
    assert "val/word_accuracy" in history[-1]
    assert "<th>word_accuracy</th>" in (run / "eval/report.html").read_text()
    assert json.loads((run / "config.json").read_text())["train"]["batch_size"] == 3
    chosen = json.loads((run / "memory.json").read_text())["chosen"]
    assert chosen == {"accumulate": 1, "remat": False, "fsdp": 1}
    assert any((run / "tensorboard").glob("events.*"))


@pytest.mark.slow
def test_a_killed_run_continues_to_the_same_result_without_tensorflow(run, shapes, tmp_path):
    workdir = helpers.copy_at_step_20(run, tmp_path)
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    shutil.copy(ROOT / "train.py", tmp_path)
    flags = helpers.train_command(shapes, workdir)[1:]
    done = subprocess.run([sys.executable, tmp_path / "train.py", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"from step 20" in done.stderr and b"report.html" in done.stdout
    losses = [[row["loss"] for row in read_history(folder)] for folder in (run, workdir)]
    assert losses[0] == losses[1]
    predictions = [(folder / "eval/predictions.json").read_text() for folder in (run, workdir)]
    assert predictions[0] == predictions[1]


def test_another_config_cannot_continue_a_run(run, shapes, capsys):
    before = (run / "config.json").read_text()
    assert cli.main([*helpers.train_command(shapes, run), "--config.seed=1"]) == 1
    assert "seed: 0 there, 1 now" in capsys.readouterr().err
    assert (run / "config.json").read_text() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=omnitube"], "omnitube:demo"),
        (["--config=omnitube:smal"], "did you mean 'small'"),
        (["--config=omnitube:demo", "--config.train.step=1"], "did you mean 'train.steps'"),
        (["--config=omnitube:demo", "--config.train.batch_size=0"], "train.batch_size"),
        (["--config=omnitube", "--config.data.source={shapes}"], "weights.pretrained=false"),
    ],
)
def test_bad_input_is_refused_before_any_work(
    flags, message, shapes, served, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["train", *(flag.format(shapes=shapes) for flag in flags)]) == 1
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_damaged_line_of_the_log_is_skipped(tmp_path, warnings):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\0{"a": 1}\n{"step": 3}\n{"st')
    assert read_history(tmp_path) == [{"step": 1}, {"step": 3}]
    assert ["line 2 is damaged" in warning for warning in warnings()] == [True]
