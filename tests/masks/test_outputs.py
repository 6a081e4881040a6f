"""Masks in every file that a result is saved as, and the commands that ask for them."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from omnistvg_jax import UserError, cli, score
from omnistvg_jax.cli import ground as ground_command
from omnistvg_jax.inference import library
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media.video import Video
from omnistvg_jax.pretrained import scorer
from tests import helpers, videos
from tests.masks.scenes import Given, blue_box, film, ground, occurrence, red_box, tube

BOTH = occurrence(tube(red_box), tube(blue_box, position=4))


@pytest.fixture
def video(tmp_path):
    return film(tmp_path / "videos/clip", hidden=range(15, 20))


@pytest.fixture
def result(video, segmenter):
    return ground(video, BOTH)


def test_coco_holds_the_masks_and_no_file_has_a_row_for_a_hidden_object(result, tmp_path):
    result.save_coco(tmp_path / "coco")
    coco, dog = COCO(tmp_path / "coco/annotations.json"), result.objects[0]
    dogs = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(["dog"])))
    frames = [coco.imgs[one["image_id"]]["frame"] for one in dogs]
    assert frames == [2, 7, 12, 22, 27, 32, 37]
    for frame, one in zip(frames, dogs, strict=True):
        assert (coco.annToMask(one) == dog.masks[frame]).all()
        assert one["area"] == dog.masks[frame].sum()
    result.save_csv(tmp_path / "a.csv")
    result.save_mot(tmp_path / "a.txt")
    assert len(list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))) == 75
    assert len((tmp_path / "a.txt").read_text().splitlines()) == 75


def test_davis_has_an_indexed_png_for_each_frame_and_spares_the_users_files(
    result, video, tmp_path
):
    (folder := tmp_path / "out/clip").mkdir(parents=True)
    (folder / "00003.png").write_text("mine")
    assert result.save_davis(tmp_path / "out") == result.save_davis(folder) == [folder]
    assert (folder / "00003.png.1.bak").read_text() == "mine"
    assert len(list(folder.glob("*.png"))) == 40
    with Image.open(folder / "00003.png") as image:
        assert image.mode == "P" and image.getpalette()[:12] == [
            0,
            0,
            0,
            128,
            0,
            0,
            0,
            128,
            0,
            128,
            128,
            0,
        ]
        for number, found in enumerate(result.objects, 1):
            assert ((np.asarray(image) == number) == found.masks[3]).all()
    with pytest.raises(UserError, match="is an input"):
        result.save_davis(video.parent)
    with pytest.raises(UserError, match="masks=True"):
        ground(video, BOTH, masks=False).save_davis(folder)


def test_the_video_tints_the_mask(result, video, tmp_path):
    middles = []
    for one in (result, ground(video, BOTH, masks=False)):
        one.save_video(tmp_path / "a.mp4")
        [rgb] = Video.open(tmp_path / "a.mp4").frames([0])
        middles.append(rgb[46 * 480 // 128, 112 * 480 // 128].astype(int))
    assert (
        np.abs(middles[1] - (30, 30, 220)).max() < 12 < 40 < np.abs(middles[0] - middles[1]).max()
    )


def test_supervision_gets_the_objects_that_a_frame_shows(result):
    supervision = pytest.importorskip("supervision")
    detections = result.to_supervision(16)
    assert detections.tracker_id.tolist() == [2] and detections.class_id.tolist() == [1]
    assert detections.xyxy.tolist() == [blue_box(16).tolist()]
    assert (detections.mask[0] == result.objects[1].masks[16]).all()
    assert supervision.MaskAnnotator().annotate(np.zeros((64, 128, 3), np.uint8), detections).any()
    assert len(result.to_supervision()) == 2
    with pytest.raises(UserError, match="frames are 0 to 39"):
        result.to_supervision(40)


def test_expressions_are_segmented_and_scored(result, video, tmp_path, monkeypatch, capsys):
    result.save_davis(tmp_path / "Annotations")
    expressions = {"0": {"exp": "a dog", "obj_id": "1"}, "1": {"exp": "a cat", "obj_id": "2"}}
    record = {"expressions": expressions, "frames": [f"{n:05}" for n in range(40)]}
    (meta := tmp_path / "meta_expressions.json").write_text(
        json.dumps({"videos": {"clip": record}})
    )
    engine = Given(occurrence(tube(red_box, 5, 10)))  # It answers both with the dog.
    monkeypatch.setattr(ground_command, "load", lambda args: Runner(engine))
    command = ["ground", "--annotations", str(meta), "--videos", str(video.parent)]
    assert cli.main([*command, "--davis", str(tmp_path / "out")]) == 0
    objects = score(meta, tmp_path / "out")["objects"]
    assert (objects["clip/0"]["J&F"], objects["clip/1"]["J"]) == (100, 0)
    assert cli.main([*command, "--json", str(tmp_path / "a.json")]) == 1
    assert "goes with --davis" in capsys.readouterr().err


def test_a_search_gives_masks_to_the_objects_of_its_hits(segmenter, tmp_path, monkeypatch, capsys):

    videos.write(tmp_path / "a.mp4", map(videos.picture, range(0, 40, 2)))
    engine = Given(occurrence(tube(lambda n: np.array([2 * n, 2, 2 * n + 12, 14]), 0, 10)))
    monkeypatch.setattr(scorer, "Scorer", helpers.Redness)
    monkeypatch.setattr(library.Library, "_engine", engine)
    assert (
        cli.main(
            ["search", str(tmp_path), "red", "--tubes", "--masks", "--json", "--verifier=none"]
        )
        == 0
    )
    [found] = json.loads(capsys.readouterr().out)[0]["objects"]
    assert len(found["masks"]) == 10 and found["masks"][0]["size"] == [32, 64]
