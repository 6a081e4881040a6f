"""The scores of sentences that are marked as absent."""

import pytest

from omnistvg_jax import score
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.metrics import breakdown
from tests.helpers import record

TRUE = record()
ABSENT = record(st_frame=1, end_frame=0, bbox=[])


@pytest.mark.parametrize(("protocol", "found"), [("strict", 100), ("official", 75)])
def test_saying_no_scores_fully_only_for_an_absent_sentence(protocol, found):
    labels = {"found": TRUE, "missed": TRUE} | dict.fromkeys(["no", "no too", "alarm"], ABSENT)
    labels["unanswered"] = ABSENT | {"sentence_type": "absent"}
    predictions = {"found": TRUE, "alarm": TRUE} | dict.fromkeys(["missed", "no", "no too"], ABSENT)

    scores = score(labels, predictions, protocol)

    assert scores["all"]["m_vIoU"] == pytest.approx((found + 200) / 6, abs=1e-4)
    assert scores["present"]["m_vIoU"] == scores["low"]["m_vIoU"] == found / 2
    assert scores["absent"]["m_tIoU"] == scores["absent"]["vIoU@0.5"] == 50
    assert (scores["all"]["misses"], scores["all"]["false_alarms"]) == (50, 50)
    assert scores["absent"]["misses"] is scores["present"]["false_alarms"] is None
    assert scores["videos"]["no"] == {"tIoU": 100, "vIoU": 100}


def test_labels_without_an_absent_sentence_get_no_new_scores():
    scores = score({"a": TRUE, "b": TRUE}, {"a": TRUE, "b": ABSENT})
    assert list(scores) == ["all", "low", "medium", "high", "videos"]
    assert list(scores["all"]) == ["m_tIoU", "m_vIoU", "vIoU@0.3", "vIoU@0.5", "word_accuracy"]
    assert scores["all"]["m_vIoU"] == 50


def test_a_span_without_tubes_is_neither_absent_nor_a_no():
    spanned = TRUE | {"bbox": []}
    scores = score({"a": spanned, "b": ABSENT}, {"a": spanned, "b": spanned})["all"]
    assert (scores["m_tIoU"], scores["misses"], scores["false_alarms"]) == (50, 0, 100)


def test_the_breakdown_names_a_false_alarm():
    events = annotations.parse_annotations({"true": TRUE, "absent": ABSENT}.items(), "")
    for name, cause in ("true", "false alarms"), ("absent", "scored"):
        parts, _ = breakdown.tube_breakdown(events["absent"], Grounding.from_event(events[name]))
        assert {key: x for key, x in parts.items() if x} == {cause: 1}
