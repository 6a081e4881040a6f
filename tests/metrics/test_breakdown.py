import numpy as np
import pytest

from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.metrics import breakdown, moments, tubes

BOX, HALF, FAR = (0, 0, 10, 10), (0, 0, 10, 5), (50, 20, 60, 30)


def video(*objects, end=4):
    own = tuple(Tube(word, 0, np.tile(box, (end, 1))) for word, box in objects)
    return Grounding("a man and a dog", 100, 50, end=end, tubes=own)


@pytest.mark.parametrize(
    ("guess", "expected"),
    [
        (video((1, BOX), (4, FAR)), {"scored": 1}),
        (video((1, BOX), (4, FAR), end=1), {"scored": 0.25, "the span": 0.75}),
        (video(end=0), {"the span": 1}),
        (video(), {"missed objects": 1}),
        (video((1, BOX)), {"scored": 0.5, "missed objects": 0.5}),
        (video((1, BOX), (4, FAR), (4, FAR), (1, HALF)), {"scored": 0.5, "spare tubes": 0.5}),
        (video((1, HALF), (4, FAR)), {"scored": 0.75, "loose boxes": 0.25}),
        (video((1, BOX), (1, FAR)), {"scored": 0.5, "scored, with wrong words": 0.5}),
    ],
)
def test_each_fault_is_put_down_to_its_cause(guess, expected):
    shares, _ = breakdown.tube_breakdown(video((1, BOX), (4, FAR)), guess)
    assert shares == pytest.approx(dict.fromkeys(shares, 0) | expected)


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ([30, 40], {"another time": 1}),
        ([12, 15], {"scored": 0.3, "too short": 0.7}),
        ([15, 30], {"scored": 0.25, "too short": 0.25, "too long": 0.5}),
    ],
)
def test_so_is_each_fault_of_a_moment(moment, expected):
    query = queries.Query(1, "", "", 60, np.array([[50, 60], [10, 20]]))
    shares = breakdown.moment_breakdown(
        query, Grounding(moments=np.array([[*moment, 1], [10, 20, 0]]))
    )
    assert shares == pytest.approx(dict.fromkeys(shares, 0) | expected)
    own = moments.by_query({"1": query}, {"1": Grounding(moments=np.array([[*moment, 1]]))})
    assert own["1"]["IoU"] == pytest.approx(100 * shares["scored"])


def test_the_shares_add_up_and_what_is_kept_is_the_score(shared):
    names = "annotations.json", "predictions.json"
    truths, guesses = (annotations.read_annotations(shared / "golden/bostvg" / n) for n in names)
    scores = tubes.score(truths, guesses, "strict")["videos"]
    keys = truths.keys() & guesses.keys()
    assert len(keys) > 5
    for key in keys:
        shares, _ = breakdown.tube_breakdown(truths[key], guesses[key])
        assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) > -1e-9
        kept = 100 * sum(shares[name] for name in breakdown.CREDITED_CAUSES)
        assert kept == pytest.approx(scores[key]["vIoU"], abs=1e-3)
