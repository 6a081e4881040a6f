import json
import shutil

import pytest

from omnistvg_jax import cli
from tests import helpers
from tests.training import runs


@pytest.fixture
def workdir(linear_run, tmp_path):
    return shutil.copytree(linear_run, tmp_path / "moved")


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("protocol", ["strict", "official"])
def test_scoring_the_saved_predictions_gives_the_saved_scores(run, shapes, protocol, capsys):
    files = shapes / "annos/test.json", run / "eval/predictions.json"
    assert cli.main(["score", *map(str, files), "--protocol", protocol, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores == read(run / "eval", "metrics")[protocol]
    assert len({video["tIoU"] for video in scores["videos"].values()}) > 1


def test_predictions_ignore_the_labels_and_a_missing_video_scores_zero(
    run, shapes, tmp_path, capsys
):
    def relabel(records):
        for record in records.values():
            record.update(st_frame=1, end_frame=4, bbox=helpers.record()["bbox"])

    workdir = shutil.copytree(run, tmp_path / "run")
    source = shutil.copytree(shapes, tmp_path / "relabelled")
    helpers.edit_json(source / "annos/test.json", relabel)
    (source / "videos/test-00007.mp4").unlink()
    assert cli.main(["eval", f"--workdir={workdir}", f"--config.data.source={source}"]) == 0
    assert "1 unusable records score zero" in capsys.readouterr().out
    expected = read(run / "eval", "predictions")
    del expected["test-00007.mp4"]
    assert read(workdir / "eval", "predictions") == expected
    assert read(workdir / "eval", "metrics")["strict"]["videos"]["test-00007.mp4"]["tIoU"] == 0


def test_the_control_and_the_published_procedure_say_what_they_are(run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    flags = "--as-published", "--swap-sentences", "--split=val"
    assert cli.main(["eval", f"--workdir={workdir}", *flags]) == 0
    metrics = read(workdir / "eval_swapped", "metrics")
    assert metrics["used_labels"] and metrics["swapped_sentences"]
    assert len(metrics["strict"]["videos"]) == 2
    assert read(workdir / "eval", "metrics") == read(run / "eval", "metrics")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--split=dev", "splits there are: train, test"),
        ("--config.model.width=32", "does not fit the config"),
        ("--workdir=nowhere", "has no config.json"),
    ],
)
def test_bad_input_is_refused(workdir, flag, message, capsys):
    assert cli.main(runs.eval_command(workdir, flag)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.json", "assets.json", "checkpoints/40/about/metadata"])
def test_a_newer_format_is_refused(workdir, name, capsys):
    helpers.edit_json(workdir / name, lambda content: content.update(format_version=99))
    assert cli.main(runs.eval_command(workdir)) == 1
    assert "format version 99" in capsys.readouterr().err


def test_a_field_that_the_stored_config_lacks_is_named(workdir, capsys):
    helpers.edit_json(workdir / "config.json", lambda config: config["model"]["text"].pop("heads"))
    assert cli.main(runs.eval_command(workdir)) == 1
    assert "config.model.text.heads is missing" in capsys.readouterr().err
