import numpy as np

from omnistvg_jax.training.best_checkpoint import BestCheckpoint


def validate(tracker, step, scores):
    return tracker.update(step, np.mean(scores), dict(zip("abcdef", scores, strict=False)))


def test_a_lead_that_may_be_chance_does_not_replace_the_start():
    assert validate(tracker := BestCheckpoint(), 0, [50, 60, 70, 80])
    assert not validate(tracker, 1, [90, 55, 65, 80]) and not validate(tracker, 2, [50, 60, 70, 80])
    assert tracker.best == {"step": 0, "score": 65}
    assert validate(tracker, 3, [52, 63, 72, 82]) and not validate(tracker, 4, [51, 61, 71, 81])
    assert tracker.best["step"] == 3 and tracker.start["score"] == 65


def test_the_same_lead_counts_on_many_records():
    for count, taken in (10, False), (400, True):
        keys, tracker = list(map(str, range(count))), BestCheckpoint()
        tracker.update(0, 50, dict.fromkeys(keys, 50))
        assert tracker.update(1, 52, dict(zip(keys, [82, 22] * (count // 2), strict=True))) == taken


def test_one_record_proves_nothing():
    assert validate(tracker := BestCheckpoint(), 0, [10]) and not validate(tracker, 1, [90])


def test_without_a_start_any_lead_counts():
    assert validate(tracker := BestCheckpoint(), 5, [50, 50]) and validate(tracker, 6, [90, 11])
    assert not validate(tracker, 7, [90, 11])
