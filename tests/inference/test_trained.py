"""The commands and the Python interface, with a trained model."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from omnistvg_jax import Grounder, cli
from omnistvg_jax.cli import ground
from omnistvg_jax.core import storage
from omnistvg_jax.formats import annotations
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.omnitube.model import OmniTubeModel
from tests import helpers, videos

KEY = "test-00000.mp4"


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert cli.main(["export", f"--workdir={run}", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def grounder(exported):
    return Grounder.load(exported)


@pytest.fixture
def preloaded(grounder, monkeypatch):
    """Makes the `ground` command use `grounder`, which has already traced its programs."""
    monkeypatch.setattr(ground, "load", lambda args: grounder._runner)


def test_an_export_grounds_raw_videos_as_evaluation_did(exported, run, shapes, tmp_path):
    truths = json.loads((shapes / "annos/test.json").read_text())
    (captions := tmp_path / "captions.json").write_text(
        json.dumps({key: {"caption": truth["caption"]} for key, truth in truths.items()})
    )
    flags = (
        f"--annotations={captions}",
        f"--videos={shapes / 'videos'}",
        f"--json={tmp_path}/annos/train.json",
    )
    assert cli.main(["ground", f"--workdir={exported}", *flags]) == 0
    found, expected = map(
        annotations.read_predictions, (tmp_path / "annos/train.json", run / "eval/predictions.json")
    )
    for key, grounding in expected.items():
        assert (found[key].start, found[key].end) == (grounding.start, grounding.end)
        for ours, theirs in zip(found[key].tubes, grounding.tubes, strict=True):
            np.testing.assert_allclose(ours.boxes_xyxy, theirs.boxes_xyxy, atol=0.05)
    assert any(grounding.tubes for grounding in found.values())
    assert str(shapes) not in (exported / "config.json").read_text()
    (tmp_path / "videos").symlink_to(shapes / "videos")
    assert cli.main(["check", str(tmp_path)]) == 0  # It can be trained on as it is.


def test_a_trained_model_gives_an_occurrence_a_subject_and_heeds_the_threshold(
    grounder, exported, shapes
):
    asked = shapes / "videos" / KEY, "the red square glows"
    every = grounder.ground(*asked, threshold=0)
    assert len(every.objects) > 1 and not grounder.ground(*asked, threshold=1).objects
    assert (every.occurrences[0].span, every.occurrences[0].objects) == (every.span, every.objects)
    [subject] = grounder.ground(*asked, subject=True, threshold=1).objects
    assert subject.score == max(found.score for found in every.objects)
    with pytest.raises(ValueError, match="threshold"):
        grounder.ground(*asked, threshold=50)
    with pytest.raises(ValueError, match="for the zero-shot engine"):
        Grounder.load(exported, nouns_only=True)


def test_only_a_name_with_hf_comes_from_the_hub(exported, grounder, monkeypatch):
    asked, identity = set(), grounder._runner.engine.identity()

    def download(name, file, revision):
        asked.add((name, revision))
        return exported / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ValueError, match=r"no folder rnus/paper\. .* hf://rnus/paper"):
        Grounder.load("rnus/paper")
    assert Grounder.load("hf://someone/shapes@v2")._runner.engine.identity() == identity
    assert asked == {("someone/shapes", "v2")}


@pytest.fixture(scope="module")
def long_video(shapes, tmp_path_factory):
    """A data set of one video of four of the others, with 31 samples or more."""
    folder = tmp_path_factory.mktemp("long")
    frames = np.concatenate(
        [videos.scanned(path)[1] for path in sorted(shapes.glob("videos/te*"))[:4]]
    )
    mp4.write(content := io.BytesIO(), frames, 8)
    storage.write_atomically(folder / "videos/long.mp4", content.getvalue())
    record = helpers.record(
        width=128, height=128, img_num=len(frames), caption="the red square glows"
    )
    record["bbox"][0]["position_id"] = 2
    storage.write_json(folder / "annos/test.json", {"long.mp4": record})
    return folder


def test_eval_and_ground_give_the_same_tubes_of_a_long_video_under_each_option(
    exported, long_video, tmp_path
):
    workdir = shutil.copytree(exported, tmp_path / "run")
    common = f"--workdir={workdir}", "--config.data.max_frames=8"
    commands = {
        workdir / "eval/predictions.json": ["eval", f"--config.data.source={long_video}"],
        tmp_path / "a.json": [
            "ground",
            str(long_video / "videos/long.mp4"),
            "the red square glows",
            f"--json={tmp_path / 'a.json'}",
        ],
    }

    def answers(*flags):
        assert [cli.main([*command, *common, *flags]) for command in commands.values()] == [0, 0]
        return [annotations.read_predictions(path)["long.mp4"] for path in commands]

    def same(a, b):
        extents = [[(t.position_id, t.start, t.end) for t in (found.tubes)] for found in (a, b)]
        return (a.start, a.end, extents[0]) == (b.start, b.end, extents[1]) and all(
            np.allclose(x.boxes_xyxy, y.boxes_xyxy, atol=0.05)
            for x, y in zip(a.tubes, b.tubes, strict=True)
        )

    thin, windows = answers("--long-videos=thin"), answers()
    assert same(*thin) and same(*windows) and not same(thin[0], windows[0])
    assert thin[0].tubes and windows[0].tubes


def test_windows_overlap_by_half_and_times_are_absolute(exported, long_video, monkeypatch):
    windows, decode = [], OmniTubeModel.decode

    def the_last(model, sample, outputs, options):
        windows.extend(outputs)
        return decode(model, sample, windows[-1:], options)

    monkeypatch.setattr(OmniTubeModel, "decode", the_last)
    grounder, path = (
        Grounder.load(exported, overrides={"data.max_frames": 8}),
        long_video / "videos/long.mp4",
    )
    span = grounder.ground(path, "the red square glows").span
    assert [(part.start, part.stop) for part, _ in windows[:-1]] == [
        (n, n + 8) for n in range(0, 4 * len(windows) - 4, 4)
    ]
    assert len(windows) > 6
    assert span.start_seconds == span.start_frame / 8 > Video.open(path).duration - 4.5


def test_a_part_is_grounded_like_a_video_of_its_own_but_keeps_the_whole_videos_numbers(
    grounder, long_video, tmp_path
):
    path = long_video / "videos/long.mp4"
    video = Video.open(path)
    part = grounder.ground(path, "the red square glows", start=5, end=9, threshold=0)
    _, alone = grounder._runner.on_video(path, "the red square glows", segment=(40, 72))
    assert part.span.start_frame == alone.start + 40 == 8 * part.span.start_seconds
    assert part.objects and part.span.end_seconds == alone.seconds[1] + 5
    for ours, theirs in zip(part.objects, alone.tubes, strict=True):
        assert ours.span.start_frame == theirs.start + 40
        np.testing.assert_allclose(ours.boxes, theirs.boxes_xyxy, atol=0.01)
    part.save_json(tmp_path / "a.json")
    part.save_video(tmp_path / "a.mp4")
    record = annotations.read_predictions(tmp_path / "a.json")["long.mp4"]
    assert (record.start, record.num_frames) == (part.span.start_frame, video.num_frames)
    assert Video.open(tmp_path / "a.mp4").num_frames == 32
    assert grounder.ground(path, "the red square glows", end=3).span.end_seconds <= 3


def test_a_clip_a_table_and_a_coco_folder_hold_the_result(preloaded, long_video, tmp_path):
    path, sentence = long_video / "videos/long.mp4", "the red squares glow"
    names = {"json": "a.json", "clip": "a.mp4", "csv": "a.csv", "coco": "set"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in names.items()]
    asked = "--start=0:02.5", "--end=7", "--threshold=0", "--margin=0"
    assert cli.main(["ground", str(path), sentence, *asked, *flags]) == 0
    found = annotations.read_predictions(tmp_path / "a.json")["long.mp4"]
    assert 20 <= found.start < found.end <= 56
    assert Video.open(tmp_path / "a.mp4").num_frames == found.end - found.start

    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    boxes = [[float(row[name]) for name in ("x1", "y1", "x2", "y2")] for row in rows]
    np.testing.assert_allclose(boxes, np.vstack([t.boxes_xyxy for t in found.tubes]), atol=0.011)
    assert all(float(row["seconds"]) == int(row["frame"]) / 8 for row in rows)
    assert (rows[0]["video"], int(rows[0]["frame"])) == ("long.mp4", found.tubes[0].start)

    coco, frames = COCO(tmp_path / "set/annotations.json"), videos.scanned(path)[1]
    assert 0 < len(coco.imgs) < found.end - found.start
    assert {kind["name"] for kind in coco.cats.values()} == {"square"}
    for image in coco.imgs.values():
        own = [t for t in found.tubes if t.start <= image["frame"] < t.end]
        for tube, box in zip(own, coco.imgToAnns[image["id"]], strict=True):
            x, y, width, height = box["bbox"]
            expected = tube.boxes_xyxy[image["frame"] - tube.start]
            np.testing.assert_allclose([x, y, x + width, y + height], expected, atol=0.011)
        picture = np.asarray(Image.open(tmp_path / "set/images" / image["file_name"]), float)
        assert np.abs(frames - picture).mean((1, 2, 3)).argmin() == image["frame"]


def test_the_three_outputs_and_the_round_trip_through_mot(
    grounder, preloaded, shapes, tmp_path, capsys
):
    sentence = "the red square <script>{x}</script> and two blue circles glow"
    outputs = {"json": "a.json", "video": "a.mp4", "mot": "test-00000.zip"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in outputs.items()]
    assert cli.main(["ground", str(shapes / "videos" / KEY), sentence, *flags]) == 0
    assert "Span: " in capsys.readouterr().out
    assert (
        Video.open(tmp_path / "a.mp4").num_frames == Video.open(shapes / "videos" / KEY).num_frames
    )
    (tmp_path / "s.csv").write_text(f"video,sentence\n{KEY},{sentence}\n")
    paths = str(tmp_path / "s.csv"), str(tmp_path / "set"), f"--tracks={tmp_path}"
    assert cli.main(["convert", *paths, f"--videos={shapes / 'videos'}"]) == 0
    before, after = (
        annotations.read_annotations(tmp_path / n)[KEY] for n in ("a.json", "set/annos/train.json")
    )
    assert before.tubes and after.caption == sentence
    for ours, theirs in zip(before.tubes, after.tubes, strict=True):
        assert (ours.position_id, ours.start) == (theirs.position_id, theirs.start)
        np.testing.assert_allclose(ours.boxes_xyxy, theirs.boxes_xyxy, atol=0.011)
    page = grounder.ground(shapes / "videos" / KEY, sentence)._repr_html_()
    assert "<video" in page and "<script" not in page


@pytest.mark.parametrize(
    ("name", "sentence", "flags", "message"),
    [
        ("empty.mp4", "a dog", [], "it is empty"),
        ("absent.mp4", "a dog", [], "is missing"),
        (KEY, "  ", [], "sentence is empty"),
        (KEY, "a " * 3000, [], "the limit is 5,000"),
        (KEY, "a dog", [f"--video={KEY}"], "choose another name"),
        (KEY, "a dog", [f"--clip={KEY}"], "choose another name"),
        (KEY, "a dog", [f"--coco={KEY}"], "is not a folder"),
        (KEY, "a dog", ["--start=1:00:00"], "nothing starts at 3600 s"),
    ],
    ids=range(8),
)
def test_bad_input_gets_one_line(
    shapes, tmp_path, monkeypatch, capsys, name, sentence, flags, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shapes / "videos" / KEY, tmp_path)
    (tmp_path / "empty.mp4").touch()
    assert cli.main(["ground", name, sentence, *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert name in line and message in line
