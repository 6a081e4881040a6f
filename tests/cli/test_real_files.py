"""Files as people have them give the right result, or a message that names the cause."""

import itertools
import json
import os
import shutil
import threading
import unicodedata

import pytest
from PIL import Image

import omnistvg_jax
from omnistvg_jax import UserError, cli
from omnistvg_jax.formats.checkpoints import Checkpoints
from tests import helpers


def queries(order=(0, 1, 2), scale=1):
    """They are their own perfect predictions."""
    return [
        {"qid": qid, "vid": f"v{n // 2}", "query": f"Event {n}.", "duration": 30}
        | {
            "relevant_windows": [[n, n + 5]],
            "pred_relevant_windows": [[n * scale, (n + 5) * scale, 1]],
        }
        for qid, n in enumerate(order)
    ]


def test_predictions_of_something_else_are_not_scored():
    written = [
        line | {"vid": f"{line['vid']}.mp4", "query": line["query"].lower()[:-1]}
        for line in queries()
    ]
    assert omnistvg_jax.score(queries(), written)["MR-full-mIoU"] == 100
    for order in ((1, 0, 2), (2, 1, 0)):
        with pytest.raises(UserError, match="2 of 3 predictions are for another video or sentence"):
            omnistvg_jax.score(queries(order), queries())
    with pytest.raises(UserError, match="seconds, not frames"):
        omnistvg_jax.score(queries(), queries(scale=25))
    truth = {"a": helpers.record(video="a.mp4", segment=[0, 20])}
    for other in ({"video": "b.mp4"}, {"segment": [5, 25]}):
        with pytest.raises(UserError, match="was predicted in"):
            omnistvg_jax.score(truth, {"a": truth["a"] | other})


def test_score_blames_the_right_file_and_reads_a_pipe(shapes, tmp_path, capsys):
    tubes, moments = (
        shapes / "annos/test.json",
        helpers.write_lines(tmp_path / "m.jsonl", queries()),
    )
    misnamed = shutil.copy(moments, tmp_path / "m.json")
    (huge := tmp_path / "huge.json").write_text(
        json.dumps({"a": helpers.record([[[0, 0, 1e200, 1e200]]])})
    )
    for truth, guess, said in [
        (moments, misnamed, "m.json holds moments"),
        (tubes, moments, "test.json labels tubes"),
        (moments, tubes, "m.jsonl labels moments"),
        (huge, huge, "too large"),
    ]:
        assert cli.main(["score", str(truth), str(guess)]) == 1 and said in capsys.readouterr().err
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (tubes, moments):
        threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
        assert omnistvg_jax.score(path, pipe) == omnistvg_jax.score(path, path)


def twice(source, name):
    record = json.loads((source / "annos/train.json").read_text())["train-00000.mp4"]
    if not (source / "videos" / name).exists():
        shutil.copy(source / "videos/train-00000.mp4", source / "videos" / name)
    helpers.edit_json(source / "annos/test.json", lambda records: records.update({name: record}))


def without_boxes(records):
    tube = records["test-00000.mp4"]["bbox"][0]
    tube["bbox"] = [[0, 0, 0, 0]] * len(tube["bbox"])


def renamed(old, new):
    return lambda source: (source / "annos" / old).rename(source / "annos" / new)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (renamed("test.json", "test.JSON"), "test.JSON: This file is not read"),
        (renamed("test.json", "test.json.txt"), "test.json.txt: This file is not read"),
        (renamed("test.json", "test.jsonl"), "Name it test.json"),
        (lambda source: (source / "annos/val.json").symlink_to("absent"), "Its link is broken"),
        (renamed("train.json", "training.json"), "is it training.json?"),
        (lambda source: twice(source, "./train-00000.mp4"), "in both splits"),
        (lambda source: twice(source, "copy.mp4"), "in both splits"),
        (lambda source: helpers.edit_json(source / "annos/test.json", without_boxes), "all zeros"),
    ],
)
def test_check_passes_over_nothing(source, capsys, change, said):
    change(source)
    assert cli.main(["check", str(source), "--no-decode"]) == 1 and said in capsys.readouterr().out


def test_a_name_is_found_in_either_unicode_form(source, config):
    composed, apart = (unicodedata.normalize(form, "café.mp4") for form in ("NFC", "NFD"))
    (source / "videos/test-00000.mp4").rename(source / "videos" / apart)
    path = source / "annos/test.json"
    helpers.edit_json(path, lambda own: own.update({composed: own.pop("test-00000.mp4")}))
    config.data.source = str(source)
    assert cli.main(["check", str(source)]) == 0 and not helpers.open_split(config, "test").skipped
    record = json.loads(path.read_text())[composed]
    assert omnistvg_jax.score({composed: record}, {apart: record})["all"]["m_tIoU"] == 100


def test_damaged_prepared_data_is_made_again(config, source, tmp_path):
    config.data.source, config.data.prepared_dir = str(source), str(tmp_path / "prepared")
    split = helpers.open_split(config, "test")
    expected = list(split.read(split.summaries[-1])["frames"])
    patterns = "*array_record*", "features.json", "metadata.json", "dataset_info.json", "source/*"
    for pattern, keep in itertools.product([*patterns, "../../_s*/*/*"], [None, 0, 0.5]):
        paths = list(split.annotation_path.parents[1].glob(pattern))
        assert paths, pattern
        for path in paths:
            path.unlink() if keep is None else os.truncate(path, int(keep * path.stat().st_size))
        split = helpers.open_split(config, "test")
        assert list(split.read(split.summaries[-1])["frames"]) == expected, (pattern, keep)
        assert len(split.fingerprint()) == 3


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--coco=."], "would gain frames"),
        (["--coco=c", "--json=c/annotations.json"], "another output"),
        (["--coco=e", "--json=e"], "another output"),
    ],
)
def test_no_output_lands_in_an_input_or_on_another(tmp_path, monkeypatch, capsys, flags, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    Image.new("RGB", (8, 8)).save("images/1.png")
    assert cli.main(["ground", "images", "a dog", "--detector=./absent", *flags]) == 1
    assert said in capsys.readouterr().err and len(list(tmp_path.rglob("*"))) == 2


def test_a_copy_among_the_checkpoints_is_no_step_and_a_stopped_export_resumes(
    run, tmp_path, capsys
):
    workdir, export = shutil.copytree(run, tmp_path / "run"), tmp_path / "export"
    for name in ("backup_2025", "0099"):
        shutil.copytree(workdir / "checkpoints/40", workdir / "checkpoints" / name)
    assert Checkpoints(workdir / "checkpoints").steps() == [20, 40]
    for _ in range(2):
        assert cli.main(["export", f"--workdir={workdir}", str(export)]) == 0
        (export / "config.json").unlink()
    assert cli.main(["generate", str(export)]) == 1 and "holds a model" in capsys.readouterr().err


def test_a_report_needs_no_videos_and_names_a_damaged_evaluation(run, shapes, tmp_path, capsys):
    source = shutil.copytree(shapes, tmp_path / "data")
    workdir = shutil.copytree(run, tmp_path / "run")
    flags = f"--workdir={workdir}", f"--config.data.source={source}"
    assert cli.main(["report", *flags]) == 0
    shutil.rmtree(source / "videos")
    assert cli.main(["report", *flags]) == 0
    helpers.edit_json(workdir / "eval/metrics.json", lambda own: own["strict"].pop("videos"))
    assert cli.main(["report", *flags]) == 1 and "'videos' is missing" in capsys.readouterr().err
