"""VidSTG and HC-STVG, in folders laid out as they are published."""

import collections
import json
import shutil

import numpy as np
import pytest
from omnistvg_jax.datasets.vidstg import Vidstg

from omnistvg_jax import cli, tasks
from omnistvg_jax.core import storage
from omnistvg_jax.media import jpeg
from tests import helpers


def write_vidor(folder, vid, frames, tids):
    def box(frame, tid):
        return {"tid": tid, "bbox": {"xmin": frame % 50, "ymin": tid, "xmax": 90, "ymax": 100}}

    trajectories = [[box(frame, tid) for tid in tids] for frame in range(frames)]
    content = {"video_path": f"0000/{vid}.mp4", "trajectories": trajectories}
    storage.write_json(folder / f"validation/0000/{vid}.json", content, indent=None)


def put_video(shapes, path):
    path.parent.mkdir(parents=True)
    shutil.copy(shapes / "videos/test-00000.mp4", path)
    return json.loads((shapes / "annos/test.json").read_text())["test-00000.mp4"]["img_num"]


@pytest.mark.parametrize(("split", "count"), [("val", 3996), ("test", 4610)])
def test_vidstgs_real_files_load_with_made_up_boxes(shared, tmp_path, split, count):
    name = f"annotations/{split}_annotations.json.gz"
    (tmp_path / "annotations").mkdir()
    items = storage.read_json(
        shutil.copy(
            shared / f"data/annotations/vidstg/{split}_annotations.json.gz", tmp_path / name
        )
    )
    first = items[0]
    write_vidor(
        tmp_path, first["vid"], first["frame_count"], [o["tid"] for o in first["subject/objects"]]
    )
    records = Vidstg.read(tmp_path / name)
    kinds = collections.Counter(
        key.rpartition("/")[2][0] for key in (*records.annotations, *records.faults)
    )
    assert kinds == {"d": count, "i": sum(len(item["questions"]) for item in items)}
    assert records.annotations and all("in neither" in f for [f] in records.faults.values())
    for truth in records.annotations.values():
        assert (
            0
            <= truth.start
            == truth.tubes[0].start
            < truth.tubes[0].end
            == truth.end
            <= truth.num_frames
        )


def test_vidstgs_sentences_share_their_segment_and_are_scored_by_type(shapes, tmp_path):
    write_vidor(tmp_path, "1", count := put_video(shapes, tmp_path / "video/0000/1.mp4"), [0, 5])
    item = {"vid": "1", "fps": 8, "frame_count": count, "width": 128, "height": 128}
    item |= {
        "used_segment": {"begin_fid": 10, "end_fid": 26},
        "temporal_gt": {"begin_fid": 14, "end_fid": 23},
    }
    item["captions"] = [{"description": "a red square", "target_id": 0}]
    item["questions"] = [{"description": "what glows?", "target_id": 5}]
    storage.write_json(tmp_path / "annotations/test_annotations.json", [item])
    config = helpers.tiny_config(data__builder="vidstg", data__source=tmp_path, augment__flip=0)
    split = helpers.open_split(config, "test")
    task = tasks.for_config(config).fitted(split)
    question, rng = split.summaries[1], np.random.default_rng(0)
    example = task.model.example(*task.read_labelled(split, question, slice(0, 5)), rng, 5, 8)
    assert example.targets.span.tolist() == [1, 3] and len(split.records[1]["frames"]) == 0
    np.testing.assert_array_equal(example.inputs.frames, jpeg.decode(split.records[0]["frames"], 5))
    np.testing.assert_allclose(example.targets.boxes_cxcywh[1, 0] * 128, [52, 52.5, 76, 95])
    assert example.inputs.tokens[:3].tolist() == task.model.tokenize("what glows?")
    key, truth = next(iter(task.score(split, {}).annotations.items()))
    scores = task.score(split, {key: truth}).scores["strict"]
    assert (scores["declarative"]["m_vIoU"], scores["interrogative"]["m_vIoU"]) == (100, 0)


@pytest.mark.parametrize(
    ("builder", "name", "fields"),
    [
        ("hcstvg1", "test.json", {"caption": "A man turns.", "width": 128, "height": 128}),
        ("hcstvg2", "val_v2.json", {"English": "A man turns.", "img_size": [128, 128, 3]}),
    ],
)
def test_hc_stvgs_frames_count_from_one_and_its_boxes_have_sizes(
    shapes, tmp_path, builder, name, fields
):
    record = {"img_num": put_video(shapes, tmp_path / "video/3/55_a.mp4"), "st_frame": 5}
    storage.write_json(
        tmp_path / name, {"55_a.mkv": record | fields | {"bbox": [[10, 20, 30, 40]] * 9}}
    )
    config = helpers.tiny_config(data__builder=builder, data__source=tmp_path)
    [truth] = (
        tasks.for_config(config).score(helpers.open_split(config, "test"), {}).annotations.values()
    )
    assert (truth.caption, truth.start, truth.end) == ("A man turns.", 4, 13)
    assert truth.tubes[0].boxes_xyxy[0].tolist() == [10, 20, 40, 60]


def test_hc_stvgs_boxes_are_cut_to_the_frame_and_empty_ones_left_out(shapes, tmp_path, capsys):
    inverted, far_out, usual = [-40, 0, -27, -47], [100, -30, 90, 70], [10, 20, 30, 40]
    record = {"img_num": put_video(shapes, tmp_path / "video/a.mp4"), "st_frame": 1}
    record |= {"English": "A man turns.", "img_size": [128, 128, 3]}
    boxes = [inverted, far_out, inverted, usual, inverted]
    storage.write_json(tmp_path / "val_v2.json", {"a.mp4": record | {"bbox": boxes}})
    config = helpers.tiny_config(data__builder="hcstvg2", data__source=tmp_path, data__fps=8)
    split = helpers.open_split(config, "test")
    [truth] = tasks.for_config(config).score(split, {}).annotations.values()
    assert (truth.start, truth.end, truth.tubes[0].start) == (0, 5, 1)
    assert truth.tubes[0].boxes_xyxy.tolist() == [[100, 0, 128, 40], [0] * 4, [10, 20, 40, 60]]
    assert np.flatnonzero(split.read(split.summaries[0])["box_mask"]).tolist() == [1, 3]
    assert cli.main(["check", str(tmp_path)]) == 0
    assert "boxes were cut to the frame" in capsys.readouterr().out
