"""No command destroys a file of the user's."""

import csv
import json
import shutil

import pytest

from omnistvg_jax import cli
from omnistvg_jax.core import outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.report import sweep
from tests import helpers


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_only_an_unchanged_output_is_replaced(tmp_path, warnings):
    (path := tmp_path / "a.json").write_bytes(b"mine")
    for content in (b"first", b"second"):
        outputs.write(path, content)
    path.write_bytes(b"corrected")
    outputs.write(path, b"third")
    expected = {"a.json": b"third", "a.json.1.bak": b"mine", "a.json.2.bak": b"corrected"}
    assert contents(tmp_path) == expected
    assert warnings()[-1] == f"The earlier {path} is kept as {path}.2.bak."


def test_a_failed_write_changes_nothing_and_names_the_file(tmp_path):
    (path := tmp_path / "a").write_bytes(b"mine")
    with pytest.raises(OSError, match=f"No space left.*{path}"), outputs.writing(path) as partial:
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")
    assert contents(tmp_path) == {"a": b"mine"}


def test_an_input_is_known_by_any_of_its_names(tmp_path):
    (video := tmp_path / "a.mp4").touch()
    (tmp_path / "soft").symlink_to(video)
    (tmp_path / "hard").hardlink_to(video)
    for name in ("a.mp4", "soft", "hard"):
        with pytest.raises(UserError, match="is an input"):
            outputs.check([tmp_path / name], [video])


@pytest.mark.parametrize(
    "command",
    [
        "ground --annotations annos/test.json --videos videos --json videos/test-00003.mp4",
        "ground --annotations annos/test.json --videos videos --json annos/test.json",
        "ground frames circle --video frames/0.png",
        "ground frames circle --workdir run --json run/config.json",
        "ground frames circle --workdir run --mot run/model.safetensors",
        "check . --sheet annos/train.json",
        "check . --sheet videos/train-00001.mp4",
    ],
)
def test_no_command_writes_over_its_input(shapes, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(shutil.copytree(shapes, tmp_path / "set"))
    for name in ("frames/0.png", "run/config.json", "run/model.safetensors"):
        storage.write_atomically(tmp_path / "set" / name, b"mine")
    before = (target := tmp_path / "set" / command.split()[-1]).read_bytes()
    assert cli.main(command.split()) == 1
    assert "is an input" in capsys.readouterr().err and target.read_bytes() == before


def test_generate_keeps_videos_of_the_same_names(tmp_path, capsys):
    storage.write_atomically(tmp_path / "videos/test-00000.mp4", b"mine")
    assert cli.main(["generate", str(tmp_path), "--videos=1"]) == 0
    assert (tmp_path / "videos/test-00000.mp4.1.bak").read_bytes() == b"mine"
    assert "is kept as" in capsys.readouterr().err and cli.main(["check", str(tmp_path)]) == 0


def test_another_evaluation_moves_the_last_aside(run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("eval?*"))
    before = contents(workdir / "eval")
    for _ in range(2):
        assert cli.main(["eval", f"--workdir={workdir}", "--split=val"]) == 0
    assert json.loads((workdir / "eval/metrics.json").read_text())["split"] == "val"
    assert contents(workdir / "eval.1.bak") == before and len(list(workdir.glob("eval*"))) == 2
    written = {"metrics.json", "predictions.json", "report.html", "report.json"}
    assert set(contents(workdir / "eval")) == written


def test_training_keeps_other_files_of_its_names(run, shapes, tmp_path):
    for name in (names := ("config.json", "assets.json", "metrics.jsonl")):
        (tmp_path / name).write_text('{"mine": 1}\n')
    assert cli.main(helpers.train_command(shapes, tmp_path, train__then_evaluate=False)) == 0
    assert {(tmp_path / f"{name}.1.bak").read_text() for name in names} == {'{"mine": 1}\n'}


def test_a_sweeps_case_stays_text_in_a_spreadsheet(tmp_path):
    lost = {"skipped_steps": 0, "dropped_videos": 0}
    cases = "=1+1", "@a", "+a", "-a", "a=1"
    sweep.write(
        tmp_path, [sweep.SweepRun(case, 0, "m", {1: {"m": 1}}, {"m": 0}, lost) for case in cases]
    )
    with (tmp_path / "sweep.csv").open() as file:
        written = [row["case"] for row in csv.DictReader(file)][::2]
    assert written == ["'=1+1", "'@a", "'+a", "'-a", "a=1"]
