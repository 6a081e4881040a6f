import hypothesis
import numpy as np
import pytest

from omnistvg_jax.formats import queries
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.metrics import breakdown, moments, tubes
from tests import strategies

BOX, HALF, FAR = (0, 0, 10, 10), (0, 0, 10, 5), (50, 20, 60, 30)


def video(*objects, end=4):
    own = tuple(Tube(word, 0, np.tile(box, (end, 1))) for word, box in objects)
    return Grounding("a man and a dog", 100, 50, end=end, tubes=own)


@pytest.mark.parametrize(
    ("pred", "expected"),
    [
        (video((1, BOX), (4, FAR)), {"scored": 1}),
        (video((1, BOX), (4, FAR), end=1), {"scored": 0.25, "span errors": 0.75}),
        (video(end=0), {"span errors": 1}),
        (video(), {"missed objects": 1}),
        (video((1, BOX)), {"scored": 0.5, "missed objects": 0.5}),
        (video((1, BOX), (4, FAR), (4, FAR), (1, HALF)), {"scored": 0.5, "unmatched tubes": 0.5}),
        (video((1, HALF), (4, FAR)), {"scored": 0.75, "loose boxes": 0.25}),
        (video((1, BOX), (1, FAR)), {"scored": 0.5, "scored, with wrong words": 0.5}),
    ],
)
def test_each_loss_of_viou_is_attributed_to_its_cause(pred, expected):
    fractions, _ = breakdown.tube_breakdown(video((1, BOX), (4, FAR)), pred)
    assert fractions == pytest.approx(dict.fromkeys(fractions, 0) | expected)


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ([30, 40], {"wrong moment": 1}),
        ([12, 15], {"scored": 0.3, "too short": 0.7}),
        ([15, 30], {"scored": 0.25, "too short": 0.25, "too long": 0.5}),
    ],
)
def test_each_loss_of_a_moments_iou_is_attributed_to_its_cause(moment, expected):
    query = queries.Query(1, "", "", 60, np.array([[50, 60], [10, 20]]))
    fractions = breakdown.moment_breakdown(
        query, Grounding(moments=np.array([[*moment, 1], [10, 20, 0]]))
    )
    assert fractions == pytest.approx(dict.fromkeys(fractions, 0) | expected)
    own = moments.by_query({"1": query}, {"1": Grounding(moments=np.array([[*moment, 1]]))})
    assert own["1"]["IoU"] == pytest.approx(100 * fractions["scored"])


@hypothesis.given(strategies.annotations(), strategies.annotations())
def test_the_breakdown_adds_up_to_one_and_credits_the_strict_viou(gt, pred):
    fractions, _ = breakdown.tube_breakdown(gt, pred)
    assert sum(fractions.values()) == pytest.approx(1) and min(fractions.values()) > -1e-9
    scores = tubes.score({"v": gt}, {"v": pred}, "strict")["videos"]["v"]
    credited = sum(fractions[name] for name in breakdown.CREDITED_CAUSES)
    assert 100 * credited == pytest.approx(scores["vIoU"], abs=1e-3)
    assert 100 * fractions["span errors"] >= 100 - scores["tIoU"] - 1e-3
