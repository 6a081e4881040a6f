"""The metrics for tubes, on cases worked by hand and against the reference figures."""

import dataclasses
import json

import hypothesis
import numpy as np
import pytest
from flax import traverse_util

from omnistvg_jax import score
from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.metrics import tubes as tube_metrics
from tests import strategies
from tests.helpers import record

BOX, HALF, FAR, AWAY = (0, 0, 10, 10), (0, 0, 10, 5), (50, 20, 60, 30), (0, 0, 0, 0)


def tiou_and_viou(gt, pred, protocol):
    scores = score({"v.mp4": gt}, {"v.mp4": pred} if pred else {}, protocol)["all"]
    return scores["m_tIoU"], scores["m_vIoU"]


def with_late_object():
    """The second object is there only in the last two of the four frames."""
    late = {"position_id": 1, "temp": [2, 4], "bbox": [FAR] * 2}
    return record() | {"bbox": [*record()["bbox"], late]}


# The official protocol drops the last annotated frame, so three of four frames remain.
HAND_WORKED = {
    "perfect": (record(), record(), (100, 100), (75, 75)),
    "no prediction": (record(), None, (0, 0), (0, 0)),
    "disjoint spans": (record(), record(start=4), (0, 0), (0, 0)),
    "no tube": (record(), record() | {"bbox": []}, (100, 0), (75, 0)),
    # The spans share 2 (officially 1) of 6 frames, each with an IoU of 1/2.
    "shifted half box": (
        record(),
        record([[HALF] * 4], start=2),
        (200 / 6, 100 / 6),
        (100 / 6, 50 / 6),
    ),
    "other resolution": (
        record(),
        record([[(0, 0, 20, 40)] * 4], width=200, height=200),
        (100, 100),
        (75, 75),
    ),
    "extra tube": (record(), record([[BOX] * 4, [FAR] * 4]), (100, 50), (75, 75)),
    "missed object": (record([[BOX] * 4, [FAR] * 4]), record(), (100, 50), (75, 75)),
    # The four frames score 1, 1, 1/2 and 1/2.
    "missed late object": (with_late_object(), record(), (100, 75), (75, 75)),
    "identity swap in one frame": (
        record([[BOX] * 4, [FAR] * 4]),
        record([[BOX, BOX, BOX, FAR], [FAR, FAR, FAR, BOX]]),
        (100, 75),
        (75, 75),
    ),
    # While the second object is out of view, the strict protocol does not count it as missed.
    "object out of view": (
        record([[BOX] * 4, [FAR, AWAY, AWAY, AWAY]]),
        record(),
        (100, 87.5),
        (75, 75),
    ),
}


@pytest.mark.parametrize("case", HAND_WORKED)
def test_hand_worked_case(case):
    gt, pred, strict, official = HAND_WORKED[case]
    assert tiou_and_viou(gt, pred, "strict") == pytest.approx(strict, abs=1e-3)
    assert tiou_and_viou(gt, pred, "official") == pytest.approx(official, abs=1e-3)


def test_videos_are_grouped_by_object_count_and_thresholds_are_exclusive():
    objects = [[(10 * n, 0, 10 * n + 9, 9)] * 7 for n in range(10)]
    counts = {"a": (1, 1), "b": (3, 1), "c": (6, 3), "d": (10, 3)}  # Annotated, and found.
    gt, pred = ({key: record(objects[: n[side]]) for key, n in counts.items()} for side in (0, 1))
    scores = score(gt, pred)
    found = {name: [scores[name][m] for m in tube_metrics.METRICS] for name in tube_metrics.GROUPS}
    assert found == {  # The videos' vIoUs are 1, 1/3, 1/2 and 3/10.
        "all": [100, 53.3333, 75, 25],
        "low": [100, 66.6667, 100, 50],
        "medium": [100, 50, 100, 0],
        "high": [100, 30, 0, 0],
    }


def test_tube_iou_covers_the_frames_in_which_both_tubes_have_a_box():
    first, second = Tube(0, 2, np.array([BOX] * 4) / 2), Tube(0, 3, np.array([HALF, AWAY, BOX] * 2))
    frames, iou = tube_metrics.tube_iou(first, second, scale=2)
    assert (frames.tolist(), iou.tolist()) == ([3, 5], [0.5, 1])
    assert not tube_metrics.tube_iou(first, dataclasses.replace(second, start=9))[1].size


@pytest.mark.parametrize("protocol", tube_metrics.PROTOCOLS)
def test_reference_figures(shared, protocol):
    folder = shared / "golden/bostvg"
    scores = score(folder / "annotations.json", folder / "predictions.json", protocol)
    actual = {k: x for k, x in traverse_util.flatten_dict(scores).items() if "word" not in k[-1]}
    expected = json.loads((folder / "expected.json").read_text())[protocol]
    assert actual == pytest.approx(traverse_util.flatten_dict(expected), abs=0.01)


def named(objects, words, **fields):
    made = record([[box] * 4 for box in objects], **fields)
    for item, word in zip(made["bbox"], words, strict=True):
        item["position_id"] = word
    return made


@pytest.mark.parametrize(
    ("true_words", "pred", "expected"),
    [
        ((1, 4), named([FAR, BOX], (4, 1)), 100),
        ((2, 5), named([FAR, BOX], (4, 1)), 100),  # Only the labels count words from 1.
        ((1, 4), named([BOX, FAR], (4, 1)), 0),
        ((1, 4), named([BOX, FAR, HALF], (4, 4, 1)), 50),  # The extra tube is in no pair.
        ((1, 4), named([(0, 0, 10, 2), FAR], (4, 4)), 100),  # A vIoU of 0.2 is not above 0.2.
        ((1, 4), named([HALF, FAR], (4, 4), start=2), 100),  # Nor is a third of 0.5.
        ((1, 4), named([(30, 30, 40, 40)], (1,)), None),
        ((4, 4), named([BOX, FAR], (4, 1)), None),
    ],
)
def test_word_accuracy_counts_good_pairs_of_videos_with_several_words(true_words, pred, expected):
    scores = score({"v.mp4": named([BOX, FAR], true_words)}, {"v.mp4": pred})
    assert scores["all"]["word_accuracy"] == expected
    header, row, *_ = map(str.split, tube_metrics.format_table({"strict": scores}).splitlines())
    assert (header[-1], row[-1]) == ("word_accuracy", "-" if expected is None else f"{expected}.00")


@hypothesis.given(strategies.annotations(), strategies.annotations())
def test_strict_scores_are_bounded_symmetric_and_independent_of_the_order_of_tubes(gt, pred):
    def scores(a, b):
        return tube_metrics.score({"v": a}, {"v": b}, "strict")["videos"]["v"]

    found = scores(gt, pred)
    assert 0 <= found["vIoU"] <= found["tIoU"] <= 100
    assert found["tIoU"] == scores(pred, gt)["tIoU"]
    reordered = dataclasses.replace(pred, tubes=pred.tubes[::-1])
    assert scores(gt, reordered)["vIoU"] == pytest.approx(found["vIoU"], abs=1e-3)
    assert scores(gt, gt) == {"tIoU": 100, "vIoU": 100}
