import json
import shutil

import numpy as np
import pytest
from PIL import Image

from omnistvg_jax import cli, tasks
from omnistvg_jax.pipelines.synthetic import events
from tests import helpers


def check(folder, capsys, *flags):
    capsys.readouterr()
    status = cli.main(["check", str(folder), "--json", *flags])
    report = json.loads(capsys.readouterr().out)
    assert status == bool(report["errors"])
    return report


def reshaped(change):
    def plant(record):
        for tube in record["bbox"]:
            tube["bbox"] = change(np.array(tube["bbox"], float)).tolist()

    return plant


FAULTS = {
    "but the video is 128 x 128": lambda r: r.update(width=360, height=640),
    "'img_num' is": lambda r: r.update(img_num=r["img_num"] + 30),
    "Give one box for each frame": lambda r: r["bbox"][0]["bbox"].pop(),
    "inverted": lambda r: r["bbox"][0]["bbox"].__setitem__(3, [50, 50, 10, 10]),
    "outside the frame": reshaped(lambda b: b + 700),
    "normalised": reshaped(lambda b: b / 128),
    "x, y, width, height": reshaped(lambda b: np.hstack([b[:, :2], b[:, 2:] - b[:, :2]])),
    "ends at frame 900": lambda r: r.update(end_frame=900),
    "beyond the caption": lambda r: r["bbox"][0].update(position_id=40),
    "too many objects": lambda r: r.update(bbox=r["bbox"][:1] * 11),
    "It is cut there": lambda r: r.update(end_frame=r["img_num"] + 2),
}


def test_real_labels_pass_and_are_drawn(shared, tmp_path, capsys):
    sheet = tmp_path / "sheet.png"
    report = check(shared / "data/real_tubes", capsys, "--no-decode", f"--sheet={sheet}")
    assert report["errors"] == report["warnings"] == []
    assert "bear (7)" in report["statistics"]["train"]["words at position_id"]
    assert Image.open(sheet).width == 1920


def test_each_planted_fault_gives_one_finding_and_the_clean_set_none(shapes, tmp_path, capsys):
    folder = shutil.copytree(shapes, tmp_path / "my set")
    clean = check(folder, capsys)
    assert clean["errors"] == clean["warnings"] == []

    train, test = (json.loads((folder / f"annos/{s}.json").read_text()) for s in ("train", "test"))
    (folder / "annos/test.json").write_text(json.dumps(dict([test.popitem()])))
    train |= test
    keys = iter(train)
    expected = {next(keys): message for message in FAULTS}
    for key, message in expected.items():
        FAULTS[message](train[key])
    missing, damaged, twice, shared_key = (next(keys) for _ in range(4))
    (folder / "videos" / missing).unlink()
    (folder / "videos" / damaged).write_bytes(b"not a video")
    text = json.dumps(train)[:-1] + f", {json.dumps(twice)}: {json.dumps(train[twice])}}}"
    (folder / "annos/train.json").write_text(text)
    helpers.edit_json(
        folder / "annos/test.json", lambda a: a.update({shared_key: train[shared_key]})
    )
    expected |= {
        missing: "missing",
        damaged: "cannot be read",
        twice: "duplicate",
        shared_key: "both splits",
    }

    report = check(folder, capsys)
    findings = report["errors"] + report["warnings"]
    assert sorted(entry["video"] for entry in findings) == sorted(expected)
    assert all(expected[entry["video"]] in entry["message"] for entry in findings)
    assert len(report["warnings"]) == 1


def test_preparing_mends_or_skips_and_a_skipped_video_scores_zero(shapes, config, tmp_path):
    config.data.source = str(folder := shutil.copytree(shapes, tmp_path / "copy"))

    def plant(records):
        FAULTS["It is cut there"](records["test-00000.mp4"])
        FAULTS["Give one box for each frame"](records["test-00001.mp4"])

    helpers.edit_json(folder / "annos/test.json", plant)
    split = helpers.open_split(config, "test")
    assert split.summaries[0].mended and list(split.skipped) == ["test-00001.mp4"]
    task = tasks.for_config(config)
    truths = task.score(split, {}).annotations
    perfect = {key: truth for key, truth in truths.items() if key not in split.skipped}
    assert task.score(split, perfect).headline["m_tIoU"] == pytest.approx(100 * 7 / 8)


def test_every_fault_of_a_set_of_moments_is_listed(tmp_path, capsys):
    events.generate(tmp_path, {"train": 4})
    flags = helpers.flags(data__video_widths="32,", data__sentence_width=32)
    assert check(tmp_path, capsys, *flags)["errors"] == []
    records = helpers.read_lines(path := tmp_path / "train.jsonl")
    records[0]["relevant_windows"], records[1]["query"] = [[5, 2]], " "
    del records[2]["duration"]
    helpers.write_lines(path, records)
    path.write_text(path.read_text() + "{broken\n")
    (tmp_path / "clip_features/train-00003.npz").unlink()
    messages = [entry["message"] for entry in check(tmp_path, capsys, *flags)["errors"]]
    causes = "'duration' is missing", "line 9", "must end after", "is empty", "00003.npz is missing"
    assert all(cause in message for cause, message in zip(causes, messages, strict=True))
