"""The metrics for moments, on cases worked by hand and against the official evaluator's figures."""

import json

import hypothesis
import numpy as np

from omnistvg_jax import score
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.metrics import moments
from tests import strategies


def test_hand_worked_moment_retrieval():
    queries = {
        "a": Query(0, "a", "v", 150, np.array([[0.0, 10], [20, 40]])),
        "b": Query(1, "b", "v", 150, np.array([[50.0, 100]])),
    }
    predictions = {
        # A hit, a miss, and a hit with IoU 0.6. The AP is (1 + 2/3) / 2 at the three thresholds
        # up to 0.6, and 1/2 at the other seven, so its mean is 0.6.
        "a": Grounding(moments=np.array([[0, 10, 0.9], [60, 70, 0.8], [20, 32, 0.7]])),
        "b": Grounding(moments=np.array([[50, 70, 0.9]])),  # An IoU of 0.4, and an AP of 0.
    }
    assert moments.score(queries, predictions) == {
        "MR-full-R1@0.3": 100,
        "MR-full-R1@0.5": 50,
        "MR-full-R1@0.7": 50,
        "MR-full-mIoU": 70,
        "MR-full-mAP": 30,
        "MR-full-mAP@0.5": 41.67,
        "MR-full-mAP@0.75": 25,
        "MR-short-mAP": 100,
        "MR-middle-mAP": 10,  # A precision of 1/3 at three of the ten thresholds.
        "MR-long-mAP": 0,
    }
    by_query = {"a": {"IoU": 100, "AP": 60}, "b": {"IoU": 40, "AP": 0}}
    assert moments.by_query(queries, predictions) == by_query


def test_a_window_is_matched_only_once():
    query = Query(0, "a", "v", 150, np.array([[0.0, 10], [20, 30]]))
    repeated = Grounding(moments=np.array([[0, 10, 0.9], [0, 10, 0.8]]))
    assert moments.score({"a": query}, {"a": repeated})["MR-full-mAP"] == 50


def test_hand_worked_highlight_detection():
    ratings = np.array([[4, 3, 2], [3, 2, 1]])  # Of the clips 1 and 2, by three annotators.
    query = Query(0, "a", "v", 8, np.array([[2.0, 6]]), np.array([1, 2]), ratings)
    scores = moments.score({"a": query}, {"a": Grounding(saliency=np.array([0.1, 0.8, 0.9, 0.2]))})
    # Clip 2 ranks first and clip 1 second, so an annotator who accepts only clip 1 gives AP 1/2.
    assert {name: x for name, x in scores.items() if name.startswith("HL")} == {
        "HL-min-Fair-mAP": 83.33,  # 1, 1 and 1/2.
        "HL-min-Fair-Hit1": 100,
        "HL-min-Good-mAP": 50,  # 1, 1/2 and 0.
        "HL-min-Good-Hit1": 100,
        "HL-min-VeryGood-mAP": 16.67,  # 1/2, 0 and 0.
        "HL-min-VeryGood-Hit1": 0,
    }


def test_the_official_evaluators_figures(shared):
    golden = shared / "golden/qvhighlights"
    labels = shared / "data/annotations/qvhighlights/highlight_val_release.jsonl.gz"
    scores = score(labels, golden / "sample_val_preds.jsonl")
    expected = json.loads((golden / "sample_val_preds_metrics_raw.json").read_text())["brief"]
    assert len(expected) == 14 and {name: scores[name] for name in expected} == expected
    assert scores.keys() - expected.keys() == {"MR-full-R1@0.3", "MR-full-mIoU"}


@hypothesis.settings(max_examples=20)
@hypothesis.given(strategies.windows, strategies.windows)
def test_scores_are_ordered_perfect_for_the_labels_and_halved_by_a_missing_prediction(gt, pred):
    def ranked(windows):
        return Grounding(moments=np.column_stack([windows, np.linspace(1, 0, len(windows))]))

    query = Query(0, "a", "v", 150, np.array(gt, float))
    scores = moments.score({"0": query}, {"0": ranked(pred)})
    assert scores["MR-full-R1@0.3"] >= scores["MR-full-R1@0.5"] >= scores["MR-full-R1@0.7"]
    assert 100 >= scores["MR-full-mAP@0.5"] >= scores["MR-full-mAP"] >= 0
    perfect = moments.score({"0": query, "1": query}, {"0": ranked(gt)})
    assert {value for name, value in perfect.items() if "full" in name} == {50}
