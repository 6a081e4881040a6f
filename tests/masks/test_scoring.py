"""J and F, and the layouts of DAVIS, Ref-DAVIS and MeViS."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image

from omnistvg_jax import UserError, score
from omnistvg_jax.formats import coco, davis
from omnistvg_jax.formats.masks import CroppedMask
from omnistvg_jax.metrics import masks


def square(left=20, number=1):
    indices = np.zeros((100, 200), np.uint8)
    indices[20:60, left : left + 40] = number
    return indices


def write(folder, *frames):
    davis.write(folder, ((f"{n:05}", indices) for n, indices in enumerate(frames)))
    return folder


@given(arrays(bool, (7, 9)))
def test_a_mask_survives_cropping_and_run_lengths(mask):
    cropped = CroppedMask.of(mask)
    assert (cropped.in_frame(mask.shape) == mask).all() if cropped else not mask.any()
    assert (coco.decode_mask(json.loads(json.dumps(coco.encode_mask(mask)))) == mask).all()


def test_contours_match_within_the_tolerance_which_is_two_pixels_here():
    truth, empty = square() > 0, np.zeros((100, 200), bool)
    assert masks.contour_accuracy(truth, square(22) > 0) == 1
    assert masks.contour_accuracy(truth, square(23) > 0) == pytest.approx(0.525)
    assert masks.region_similarity(truth, square(30) > 0) == 0.6
    for measure in (masks.region_similarity, masks.contour_accuracy):
        assert (measure(empty, empty), measure(truth, empty), measure(empty, truth)) == (1, 0, 0)


def test_davis_leaves_out_the_first_and_last_frames_and_the_void(tmp_path, warnings):
    truth = square() + square(100, 2) + square(150, 255)
    for name in "ab":
        write(tmp_path / "Annotations/480p" / name, truth, truth, truth)
    write(tmp_path / "out/a", 0 * truth, square(30) + square(100, 2), 0 * truth)
    scores = score(tmp_path, tmp_path / "out")
    assert [one["J"] for one in scores["objects"].values()] == [60, 100, 0, 0]
    assert scores["J"] == 40 and "2 objects have no masks" in warnings()[0]
    assert score(tmp_path / "Annotations/480p/a", tmp_path / "out/a")["J"] == 80


def test_mevis_scores_the_union_of_a_sentences_objects_on_every_frame(tmp_path):
    expression = {"exp": "two dogs", "obj_id": [0, 1], "anno_id": [7, 8]}
    record = {"expressions": {"0": expression}, "frames": ["00000", "00001"]}
    (tmp_path / "meta_expressions.json").write_text(json.dumps({"videos": {"v": record}}))
    codes = {"7": [coco.encode_mask(square()), None], "8": [coco.encode_mask(square(100)), None]}
    (tmp_path / "mask_dict.json").write_text(json.dumps(codes))
    (folder := tmp_path / "out/v/0").mkdir(parents=True)
    Image.fromarray(255 * square()).convert("RGB").save(folder / "00000.PNG")
    Image.fromarray(square() < 0).save(folder / "00001.png")
    assert score(tmp_path, tmp_path / "out")["J"] == 75


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "has no 00001.png"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "not a whole PNG"),
        (
            lambda path: Image.new("L", (8, 4)).save(path),
            "is 8 x 4, but its annotation is 200 x 100",
        ),
        (lambda path: Image.new("RGB", (200, 100), "red").save(path), "holds colours"),
        (lambda path: Image.fromarray(square(number=3)).save(path), "the object 3"),
        (lambda path: path.parent.rename(path.parent.with_name("b")), "no masks for anything"),
    ],
)
def test_masks_that_cannot_be_scored_are_refused(tmp_path, spoil, message):
    write(tmp_path / "truth/a", *[square()] * 3)
    spoil(write(tmp_path / "out/a", *[square()] * 3) / "00001.png")
    with pytest.raises(UserError, match=message):
        score(tmp_path / "truth", tmp_path / "out")


def test_an_expression_cannot_name_a_file_outside_its_folder(tmp_path):
    record = {"expressions": {"../../x": {"exp": "a dog"}}, "frames": []}
    (path := tmp_path / "meta_expressions.json").write_text(json.dumps({"videos": {"v": record}}))
    with pytest.raises(UserError, match="cannot be the name of a file"):
        davis.read_expressions(path)
