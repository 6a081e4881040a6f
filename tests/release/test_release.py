"""What release 892275e stored still opens, and gives the answers that it gave then.

That commit wrote the archive, from generated data under /example; never write it again. The runs
were started by `commands.json` and logged four steps, but have only step 2's checkpoint, from which
their predictions and exports come. `grounded/` is `omnistvg ground` with those exports, `features/`
is `omnistvg features` with the random `clip/`, and `configs/` holds every shipped variant.
"""

import json
import shutil

import numpy as np
import pytest
from flax import traverse_util

from omnistvg_jax import Grounder, cli, settings
from omnistvg_jax.formats import annotations, feature_files
from tests import helpers

SOURCES = {"paper": "shapes", "demo": "shapes", "moments": "events"}


def command(release, name, workdir, *flags):
    started = json.loads((release / "commands.json").read_text())[name]
    return ["train", *started, f"--workdir={workdir}", *flags]


def assert_same(found, expected):
    """Compares JSON, allowing for another processor's rounding."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_same(found[name], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == pytest.approx(expected, abs=0.02)


def predictions(workdir):
    [path] = workdir.glob("eval/predictions.*")
    return helpers.read_lines(path) if path.suffix == ".jsonl" else json.loads(path.read_text())


@pytest.mark.parametrize("name", ["paper", "moments"])
def test_a_run_predicts_the_same_from_its_prepared_data(release, name):
    workdir = release / "runs" / name
    expected = predictions(workdir)
    shutil.rmtree(workdir / "eval")
    assert cli.main(["eval", f"--workdir={workdir}"]) == 0
    assert_same(predictions(workdir), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper", "moments"])
def test_the_command_that_started_a_run_continues_it(release, name, capsys):
    workdir = release / "runs" / name
    expected = helpers.losses(workdir)
    assert cli.main(command(release, name, workdir, "--config.train.then_evaluate=false")) == 0
    assert "from step 2" in capsys.readouterr().err
    assert helpers.losses(workdir) == pytest.approx(expected, rel=1e-3)
    # The config that it has now stored goes with that command too.
    assert cli.main(command(release, name, workdir, "--config.train.then_evaluate=false")) == 0
    assert "already reached step 4" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo", "moments"])
def test_an_export_predicts_the_same_from_the_source(release, name):
    export, source = release / "exports" / name, release / SOURCES[name]
    assert cli.main(["eval", f"--workdir={export}", f"--config.data.source={source}"]) == 0
    assert_same(predictions(export), predictions(release / "runs" / name))


def test_an_export_grounds_the_same(release):
    name = "paper"
    video = release / "shapes/videos/test-00000.mp4"
    result = Grounder.load(release / "exports" / name).ground(video, "the red square glows")
    result.save_json(release / "found.json")
    paths = release / "found.json", release / f"grounded/{name}.json"
    assert_same(*(json.loads(path.read_text()) for path in paths))
    assert len(annotations.read_annotations(paths[1])[video.name].tubes) == len(result.objects) > 0


@pytest.mark.slow
def test_init_from_takes_the_weights(release, capsys):
    name, kind, workdir = "paper", "runs", release / "tuned"
    then = {"model.pointing": False, "model.word_head": "query", "loss.inside_weight": 0}
    flags = helpers.flags(init_from=release / kind / name, train__then_evaluate=False, **then)
    assert cli.main(command(release, name, workdir, *flags)) == 0
    assert f"Starting from the weights of {release / kind / name}" in capsys.readouterr().err
    # With the same seed and data, only the weights can have lowered the first loss.
    assert helpers.losses(workdir)[0] < helpers.losses(release / "runs" / name)[0]
    shutil.rmtree(release / kind / name)
    assert cli.main(command(release, name, workdir, *flags)) == 0


@pytest.mark.parametrize("name", SOURCES)
def test_predictions_score_the_same(release, name, capsys):
    folder = release / "runs" / name / "eval"
    truths = "events/test.jsonl" if name == "moments" else "shapes/annos/test.json"
    files = release / truths, *folder.glob("predictions.*")
    assert cli.main(["score", *map(str, files), "--json"]) == 0
    found = traverse_util.flatten_dict(json.loads(capsys.readouterr().out))
    stored = json.loads((folder / "metrics.json").read_text())
    stored = traverse_util.flatten_dict(stored.get("strict", stored))
    assert len(common := found.keys() & stored.keys()) >= 8
    assert {key: found[key] for key in common} == {key: stored[key] for key in common}


@pytest.mark.parametrize("name", ["paper", "moments"])
def test_a_report_is_rebuilt_from_its_predictions(release, name):
    (page := release / "runs" / name / "eval/report.html").unlink(missing_ok=True)
    assert cli.main(["report", f"--workdir={page.parents[1]}"]) == 0
    assert "Where the 100 points" in page.read_text()


def test_a_feature_folder_is_prepared_and_holds_what_is_extracted_now(release):
    flags = str(release / "shapes/videos"), str(release / "now"), f"--model={release / 'clip'}"
    assert cli.main(["features", *flags]) == 0
    query = {"qid": 1, "query": "a", "vid": "test-00000", "duration": 4}
    helpers.write_lines(release / "train.jsonl", [query | {"relevant_windows": [[0, 2]]}])
    fields = {"source": release, "video_features": "'features',", "video_widths": "16,"}
    fields |= {"sentence_encoder": release / "clip", "sentence_width": 24}
    overrides = {f"data.{name}": str(value) for name, value in fields.items()}
    split = helpers.open_split(settings.override(settings.load("rgtr:custom"), overrides), "train")
    now = feature_files.normalized(feature_files.read(release / "now/test-00000.npz", "features"))
    np.testing.assert_allclose(split.read(split.summaries[0])["features"], now, atol=5e-3)
    assert split.builder_info["extractor"] == "/example/clip"
