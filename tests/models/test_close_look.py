"""Identities and fast motion at the default two frames a second, with a fake detector."""

import numpy as np
import pytest

from omnistvg_jax import Grounder
from omnistvg_jax.media import mp4
from omnistvg_jax.models.zero_shot import occurrences
from omnistvg_jax.ops import boxes
from tests import painted

FRAMES = 72
TIME = np.linspace(-1, 1, FRAMES)
RED, BACKGROUND = painted.scenes.COLOURS["red"], painted.shapes._BACKGROUND


@pytest.fixture
def detected(monkeypatch):
    """The frames that the detector has seen."""
    painted.install(monkeypatch)
    frames, real = [], painted.Detector._patches
    monkeypatch.setattr(painted.Detector, "_patches", lambda *a: frames.append(1) or real(*a))
    return frames


def film(path, centres, stripes=(None, None)):
    """Draws red squares of 30 pixels, with or without a stripe. Returns [objects, frames, 4]."""
    xyxy = (np.tile(np.moveaxis(centres, 1, 2), 2) + np.array([-15, -15, 15, 15])).astype(int)
    frames = np.full((FRAMES, 160, 320, 3), BACKGROUND, np.uint8)
    for own, stripe in zip(xyxy, stripes, strict=False):
        for frame, (x1, y1, x2, y2) in zip(frames, own, strict=True):
            frame[y1:y2, x1:x2] = RED
            frame[y1 + 8 : y2 - 8, x1 + 6 : x2 - 6] = stripe or RED
    with path.open("wb") as file:
        mp4.write(file, frames, 24)
    return xyxy


def mean_ious(path, truth, sentence="two red squares"):
    """Pairs each object with a tube in the first frame, and gives their IoU in the last third."""
    found = Grounder.load(nouns_only=True).ground(path, sentence).objects
    tubes = np.array([one.boxes for one in found if len(one.boxes) == FRAMES]).reshape(
        -1, FRAMES, 4
    )
    ious = boxes.iou(truth[:, None].astype(float), tubes)
    return np.array(
        [row[row[:, :8].sum(1).argmax(), -24:].mean() if len(row) else 0 for row in ious]
    )


LEVEL = np.full(FRAMES, 80)
PATHS = {
    "twins dash past each other": (60 * np.clip(5 * TIME, -1, 1), (None, None)),
    "two meet and turn back": (-110 * abs(TIME), ((225, 215, 60), (60, 60, 225))),
}


@pytest.mark.parametrize("case", PATHS)
def test_objects_keep_their_tubes(case, detected, tmp_path, monkeypatch):
    offset, stripes = PATHS[case]
    centres = [[160 + offset, LEVEL], [160 - offset, LEVEL + 4]]
    truth = film(path := tmp_path / "a.mp4", np.array(centres), stripes)
    assert mean_ious(path, truth).min() > 0.7
    monkeypatch.setattr(occurrences.OccurrenceSearch, "relink", lambda *_: False)
    assert mean_ious(path, truth).min() < 0.3


def test_calm_footage_costs_no_frame_and_a_jump_half_as_many_again(detected, tmp_path):
    centres = np.array([[100 + 12 * TIME, LEVEL], [150 + 12 * TIME, LEVEL]])
    assert mean_ious(tmp_path / "a.mp4", film(tmp_path / "a.mp4", centres)).min() > 0.8
    assert len(detected) == 6
    jump = np.array([[160 + 10 * TIME, 120 - 50 * np.exp(-(((TIME - 0.66) / 0.15) ** 2))]])
    mean_ious(tmp_path / "b.mp4", film(tmp_path / "b.mp4", jump), "a red square")
    assert 6 < len(detected) - 6 <= 9


def test_an_earlier_sentence_does_not_change_the_answer(detected, tmp_path):
    offset, _ = PATHS["twins dash past each other"]
    film(path := tmp_path / "a.mp4", np.array([[160 + offset, LEVEL], [160 - offset, LEVEL]]))
    grounder = Grounder.load(nouns_only=True)
    grounder.ground(path, "two red squares")
    again, fresh = (
        one.ground(path, "a red square") for one in (grounder, Grounder.load(nouns_only=True))
    )
    np.testing.assert_array_equal(again.objects[0].boxes, fresh.objects[0].boxes)
