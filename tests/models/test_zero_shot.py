"""The real detector on drawn and on real footage."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from omnistvg_jax import Grounder
from omnistvg_jax.formats import annotations
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video
from omnistvg_jax.metrics import tubes
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.detector import Detector


@pytest.fixture(scope="module")
def grounder(owlvit):
    return Grounder.load(detector=owlvit, fps=1)


def test_an_object_that_arrives_late_is_found_and_one_that_never_does_is_not(
    grounder, tmp_path, monkeypatch
):
    frames = [Image.new("RGB", (320, 240), "white") for _ in range(40)]
    for number, frame in enumerate(frames[22:]):
        ImageDraw.Draw(frame).ellipse((40 + 4 * number, 60, 160 + 4 * number, 180), "red")
    with (path := tmp_path / "late arrival.MP4").open("wb") as file:
        mp4.write(file, map(np.asarray, frames), 10)
    result = grounder.ground(path, "[a red circle] moves")
    [found] = result.objects
    assert (result.span.start_seconds, result.span.end_seconds) == pytest.approx((2.2, 4))
    assert boxes.iou(found.boxes[8], np.array([72, 60, 192, 180])) > 0.85
    assert result.sentence == "a red circle moves" and "does not understand verbs" in str(result)

    monkeypatch.setattr(Detector, "patches", None)  # The features are reused.
    result = grounder.ground(path, "A giraffe walks")
    assert result.span is None and 'Not found: "A giraffe"' in str(result)
    result.save_json(tmp_path / "none.json")
    result.save_video(tmp_path / "none.mp4")
    assert json.loads((tmp_path / "none.json").read_text())[path.name]["bbox"] == []
    assert Video.open(tmp_path / "none.mp4").num_frames == 40


def test_two_animals_among_four_in_real_video(grounder, shared, tmp_path):
    key, folder = "grid-train-2b.mp4", shared / "data/real_tubes"
    truth = annotations.read_groundings(folder / "annos/train.json")[key]
    grounder.ground(folder / "videos" / key, truth.caption).save_json(path := tmp_path / "a.json")
    assert (
        tubes.score({key: truth}, annotations.read_groundings(path), "strict")["all"]["m_vIoU"] > 70
    )
