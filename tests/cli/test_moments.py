"""RGTR from the command line."""

import gzip
import json
import shutil

import numpy as np
import pytest

from omnistvg_jax import Grounder, cli, settings
from omnistvg_jax.app import views
from omnistvg_jax.app.result_store import ResultFiles
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import feature_files
from omnistvg_jax.pipelines.synthetic import events
from tests import helpers


def miou(folder):
    return json.loads((folder / "metrics.json").read_text())["MR-full-mIoU"]


def test_it_learns_to_follow_the_sentence_and_its_file_scores_the_same(moments_run, capsys):
    assert cli.main(["eval", f"--workdir={moments_run}", "--swap-sentences"]) == 0
    assert miou(moments_run / "eval") > max(50, 1.5 * miou(moments_run / "eval_swapped"))
    truths = json.loads((moments_run / "eval/metrics.json").read_text())["annotations"]
    capsys.readouterr()
    assert cli.main(["score", truths, str(moments_run / "eval/predictions.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["MR-full-mIoU"] == miou(moments_run / "eval")


def test_an_unlabelled_split_gets_predictions(moments_run, tmp_path):
    events.generate(tmp_path, {"test": 2})
    records = helpers.read_lines(tmp_path / "test.jsonl")
    helpers.write_lines(tmp_path / "test.jsonl", [r | {"relevant_windows": []} for r in records])
    workdir = shutil.copytree(moments_run, tmp_path / "run")
    assert cli.main(["eval", f"--workdir={workdir}", f"--config.data.source={tmp_path}"]) == 0
    written = helpers.read_lines(workdir / "eval/predictions.jsonl")
    assert [line["qid"] for line in written] == [record["qid"] for record in records]
    assert len(written[0]["pred_saliency_scores"]) == records[0]["duration"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "feature files are missing, first .*train-00001.npz"),
        (np.ones((20, 7)), "width 7, but config.data.video_widths says 32"),
        (np.ones((200, 32)), "set config.data.clip_seconds to about"),
        (np.full((20, 32), np.nan), "finite numbers"),
    ],
)
def test_faulty_features_are_named_before_training(tmp_path, rows, message):
    events.generate(tmp_path, {"train": 2})
    (path := tmp_path / "clip_features/train-00001.npz").unlink()
    if rows is not None:
        feature_files.write(path, features=rows)
    config = settings.override(settings.load("rgtr:demo"), {"data.source": str(tmp_path)})
    with pytest.raises(UserError, match=message):
        helpers.open_split(config, "train")


def test_qvhighlights_is_read_with_lighthouses_folders(shared, tmp_path):
    name = "highlight_val_release.jsonl"
    with gzip.open(shared / f"data/annotations/qvhighlights/{name}.gz", "rt") as file:
        record = json.loads(file.readline())
    helpers.write_lines(tmp_path / name, [record])
    feature_files.write(tmp_path / f"slowfast/{record['vid']}.npz", features=np.ones((76, 2304)))
    feature_files.write(tmp_path / f"clip/{record['vid']}.npz", features=np.ones((75, 512)))
    feature_files.write(
        tmp_path / f"clip_text/qid{record['qid']}.npz", last_hidden_state=np.ones((9, 512))
    )
    config = settings.override(settings.load("rgtr"), {"data.source": str(tmp_path)})
    split = helpers.open_split(config, "val")
    stored = split.read(summary := split.summaries[0])
    np.testing.assert_allclose(stored["features"][74, [0, -1]], [2304**-0.5, 512**-0.5], rtol=1e-3)
    assert stored["sentence"]["features"].shape == (9, 512)
    assert summary.grades[0] == [
        record["relevant_clip_ids"][0],
        sum(record["saliency_scores"][0]),
    ]


@pytest.mark.slow
@pytest.mark.slow
def test_from_videos_to_features_to_training_to_a_raw_video(shapes, clip, tmp_path, capsys):
    extract = [
        "features",
        str(shapes / "videos"),
        str(tmp_path / "clip_features"),
        f"--model={clip}",
    ]
    assert cli.main([*extract, "--clip-seconds=0.5"]) == 0
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.npz")}
    assert cli.main([*extract, "--clip-seconds=0.5"]) == 0 and len(stamps) == 16
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert cli.main(extract) == 1 and "made in another way" in capsys.readouterr().err
    for split in ("train", "test"):
        records = json.loads((shapes / f"annos/{split}.json").read_text())
        lines = [
            {
                "qid": key,
                "query": r["caption"][:30],
                "vid": key[:-4],
                "duration": r["img_num"] / r["fps"],
            }
            | {"relevant_windows": [[r["st_time"], r["ed_time"]]]}
            for key, r in records.items()
        ]
        helpers.write_lines(tmp_path / f"{split}.jsonl", lines)
    data = {
        "source": tmp_path,
        "video_widths": "16,",
        "sentence_encoder": clip,
        "sentence_width": 24,
    }
    fields = {f"data.{name}": value for name, value in (data | {"buckets": 1}).items()}
    fields |= {f"model.{name}": 32 for name in ("width", "feedforward")} | {"matcher": "device"}
    workdir = f"--workdir={tmp_path / 'run'}"
    train = [
        "train",
        "--config=rgtr:custom",
        workdir,
        *helpers.flags(**fields, train__steps=3, train__batch_size=4),
    ]
    assert cli.main(train) == 1 and "clip_seconds=0.5" in capsys.readouterr().err
    assert cli.main([*train, "--config.data.clip_seconds=0.5"]) == 0

    first = helpers.read_lines(tmp_path / "run/eval/predictions.jsonl")[0]
    grounder, video = Grounder.load(tmp_path / "run"), shapes / "videos" / first["qid"]
    result = grounder.ground(video, first["query"])
    np.testing.assert_allclose(result.moments[0], first["pred_relevant_windows"][0], atol=0.01)
    assert [one.score for one in result.occurrences] == [score for *_, score in result.moments]
    [query] = [q for q in helpers.read_lines(tmp_path / "test.jsonl") if q["qid"] == first["qid"]]
    helpers.write_lines(tmp_path / "one.jsonl", [query])
    asked = f"--annotations={tmp_path / 'one.jsonl'}", f"--videos={shapes / 'videos'}"
    assert cli.main(["ground", workdir, *asked, f"--json={tmp_path / 'found.jsonl'}"]) == 0
    found = {line["qid"]: line for line in helpers.read_lines(tmp_path / "found.jsonl")}
    assert found[first["qid"]]["pred_relevant_windows"] == list(map(list, result.moments))
    result.save_csv(tmp_path / "a.csv")
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + len(result.moments)
    later = grounder.ground(video, first["query"], start=2)
    assert min(start for start, *_ in later.moments) >= 2 and later.span.start_seconds >= 2
    thin = Grounder.load(tmp_path / "run", overrides={"data.max_frames": 3}, long_videos="thin")
    moments = np.array(thin.ground(video, first["query"]).moments)
    assert moments[:, 1].max() > 3 * 0.5 and tuple(moments[0]) != result.moments[0]
    shown = views.grounding_view(result, ResultFiles(tmp_path))
    assert len(result.moments) == len(shown["downloads"]) - 3
    assert all(shown["files"].get(link.name).stat().st_size for link, _ in shown["downloads"])
    ground = ["ground", str(video), "a square", workdir]
    assert cli.main([*ground, "--config.data.extractor=other/clip"]) == 1
    assert "trained on features with extractor" in capsys.readouterr().err


def test_a_model_of_unknown_features_refuses_a_raw_video(moments_run):
    with pytest.raises(ValueError, match="cannot take a raw video"):
        Grounder.load(moments_run)
