import csv
import io
import json
import shutil

import numpy as np
import pytest
from scipy import stats

from omnistvg_jax import cli
from tests import helpers


@pytest.fixture
def compare(capsys):
    def call(*words, status=0):
        capsys.readouterr()
        assert cli.main(["compare", *map(str, words)]) == status
        printed = capsys.readouterr()
        if "--format=csv" in words and not status:
            return list(csv.DictReader(io.StringIO(printed.out)))
        return printed.err if status else printed.out

    return call


@pytest.fixture
def variant(run, tmp_path):
    """Copies the run's evaluation, with a vIoU of `level` in every video."""

    def make(name, level, seed=0, width=16, trained=(), **train):
        shutil.copytree(run / "eval", (folder := tmp_path / name) / "eval")
        config = json.loads((run / "config.json").read_text())
        config["seed"], config["model"]["width"] = seed, width
        config["train"].update(train)
        (folder / "config.json").write_text(json.dumps(config))

        def change(metrics):
            metrics["strict"]["all"]["m_vIoU"] = level
            metrics["trained"].update(trained)
            for own in metrics["strict"]["videos"].values():
                own["vIoU"] = level

        helpers.edit_json(folder / "eval/metrics.json", change)
        return folder

    return make


def test_seeds_are_averaged_and_fields_are_named(variant, compare):
    runs = (
        variant("a0", 10),
        variant("b0", 21, 0, 32),
        variant("a1", 20, 1),
        variant("b1", 25, 1, 32),
    )
    first, second = compare(*runs, "--format=csv")
    assert (first["m_vIoU"], first["m_vIoU by seed"]) == ("15.0", "0: 10.0, 1: 20.0")
    welch = stats.ttest_ind([21, 25], [10, 20], equal_var=False).confidence_interval()
    found = [float(second[f"m_vIoU {end}"]) for end in ("gain", "low", "high")]
    assert found == pytest.approx([8, *welch], abs=1e-3) and welch.low < 0
    assert (first["differs in"], second["differs in"]) == ("", "model.width=32")
    assert len(compare(runs[0], variant("again", 12), "--format=csv")) == 2


def test_one_seed_gets_no_interval(variant, compare):
    said = compare(variant("a", 10), variant("b", 19, 0, 32), variant("c", 19, 1, 32))
    assert "19.0 (+9.0, one seed)" in said and "cannot be told from chance" in said


@pytest.mark.parametrize(
    ("trained", "differs"),
    [
        ({"steps": 20}, "trained.steps=20 of 40"),
        ({"planned": [15, 40]}, "trained.steps=40 of 15 then 40"),
        ({"code": "edited"}, "trained.code=edited"),
        ({"data": "corrected"}, "trained.data=corrected"),
    ],
)
def test_runs_are_grouped_by_what_was_trained(variant, compare, trained, differs):
    same = variant("a", 10), variant("b", 20, 1, accumulate=2, steps=0, epochs=15)
    first, second = compare(*same, variant("c", 30, 2, trained=trained), "--format=csv")
    assert (first["m_vIoU"], second["differs in"]) == ("15.0", differs)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda metrics: metrics.update(labels="other"), "different labels"),
        (lambda metrics: metrics.update(labels=None, annotations="b.json"), "different labels"),
        (lambda metrics: metrics["strict"]["videos"].popitem(), "different keys"),
        (lambda metrics: metrics["strict"].pop("videos"), "eval` again"),
    ],
)
def test_what_cannot_be_compared_is_refused(variant, compare, change, said):
    helpers.edit_json((other := variant("b", 1)) / "eval/metrics.json", change)
    assert said in compare(variant("a", 1), other, status=1)


def test_one_moved_box_makes_other_labels(run, shapes, tmp_path, compare):
    copy = shutil.copytree(run, tmp_path / "run")
    data = shutil.copytree(shapes, tmp_path / "data")
    evaluate = ["eval", f"--workdir={copy}", f"--config.data.source={data}"]
    assert cli.main([*evaluate, "--config.inference.max_tubes=1"]) == 0
    assert "inference.max_tubes=1" in compare(run, copy)

    def move(records):
        records["test-00003.mp4"]["bbox"][0]["bbox"][0][2] -= 1

    helpers.edit_json(data / "annos/test.json", move)
    assert cli.main(evaluate) == 0
    assert "different labels" in compare(run, copy, status=1)
    assert "8 records" in compare(run, copy, "--annotations", data / "annos/test.json")


def test_moments_are_compared_but_not_with_tubes(moments_run, run, compare):
    stored = json.loads((moments_run / "eval/metrics.json").read_text())
    files = moments_run / "eval/predictions.jsonl", "--annotations", stored["annotations"]
    for words in [moments_run], files:
        [row] = compare(*words, "--format=csv")
        assert float(row["mAP"]) == stored["MR-full-mAP"]
    assert "the other moments" in compare(run, moments_run, status=1)


@pytest.mark.parametrize("sentences", [1, 3])
def test_the_interval_is_paired_and_over_videos(sentences, tmp_path, compare):
    """All the sentences of a video are missed together, so more of them tell nothing new."""
    keys = {f"{n}-{k}": n for n in range(100) for k in range(sentences)}
    for name, missed in {"truth": 0, "a": 40, "b": 20}.items():
        records = {
            key: helpers.record(start=10 * (n < missed), video=f"{n}.mp4")
            for key, n in keys.items()
        }
        (tmp_path / name).write_text(json.dumps(records))
    words = tmp_path / "a", tmp_path / "b", "--annotations", tmp_path / "truth"
    _, row = compare(*words, "--format=csv")
    doubt = 196 * np.sqrt(0.2 * 0.8 / 100)
    found = [float(row[f"m_vIoU {end}"]) for end in ("gain", "low", "high")]
    assert found == pytest.approx([20, 20 - doubt, 20 + doubt], abs=1)
    assert "most in: 20-0 +100.0." in compare(*words, "--changed=1")


@pytest.mark.parametrize(
    ("style", "shown"), [("markdown", r"=a\|\<b\>\_%"), ("latex", r"\_\%"), ("csv", "'=a|<b>_%")]
)
def test_a_name_stays_text(variant, compare, style, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = compare(variant("=a|<b>_%", 1).name, f"--format={style}")
    assert shown in (table[0]["run"] if style == "csv" else table)
