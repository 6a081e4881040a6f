"""Every file holds every occurrence, with the best one first."""

import csv
import json

import numpy as np
import pytest

from omnistvg_jax.formats import annotations, mot
from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.inference.result import build_result
from omnistvg_jax.media.video import Video
from tests import videos


@pytest.fixture
def result_of(tmp_path):
    video = Video.open(videos.write(tmp_path / "a.mp4", [videos.picture()] * 40))

    def make(*spans):
        def occurrence(start, end, score):
            tube = Tube(1, start, np.tile([8.0, 2, 20, 14], (end - start, 1)), None, "dog", score)
            return FrameOccurrence(start, end, score, (tube,))

        found = Grounding("a dog", 64, 32, 10.0, 40, sampled=tuple(range(0, 40, 5)))
        return build_result(
            video, found.with_occurrences(occurrence(*s) for s in spans), "a dog", ""
        )

    return make


def test_the_tables_and_tracks_have_them_all(result_of, tmp_path):
    result = result_of((0, 5, 0.4), (20, 30, 0.9))
    for kind in ("json", "csv", "mot", "coco"):
        getattr(result, f"save_{kind}")(tmp_path / kind)
    best = annotations.read_predictions(tmp_path / "json")["a.mp4"]
    assert (best.start, best.end, len(best.tubes), best.warnings) == (20, 30, 1, ())
    [other] = json.loads((tmp_path / "json").read_text())["a.mp4"]["other_occurrences"]
    assert (other["ed_time"], other["score"], other["bbox"][0]["temp"]) == (0.5, 0.4, [0, 5])
    rows = csv.DictReader((tmp_path / "csv").read_text().splitlines())
    assert [row["occurrence"] + row["object"] for row in rows] == ["11"] * 10 + ["22"] * 5
    assert [track.frames[0] for track in mot.read(tmp_path / "mot")[0]] == [20, 0]
    images = json.loads((tmp_path / "coco/annotations.json").read_text())["images"]
    assert [image["frame"] for image in images] == [0, 20, 25]


def test_each_gets_a_clip_and_none_is_left_from_an_earlier_answer(result_of, tmp_path):
    result = result_of((0, 5, 0.4), (20, 30, 0.9), (33, 36, 0.1))
    clips = result.save_clip(tmp_path / "c.mp4")
    assert [Video.open(path).num_frames for path in clips] == [40, 35, 37]
    clips = result.save_clip(tmp_path / "c.mp4", margin=0)
    lengths = {path.name: Video.open(path).num_frames for path in clips}
    assert lengths == {"c.mp4": 10, "c.2.mp4": 5, "c.3.mp4": 3}
    clips[2].write_text("mine")
    result_of((0, 5, 0.4)).save_clip(tmp_path / "c.mp4")
    assert [path.exists() for path in clips] == [True, False, True]
