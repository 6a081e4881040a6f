import numpy as np

from omnistvg_jax.training.best_checkpoint import BestCheckpoint


def offer(choice, step, scores):
    return choice.offer(step, np.mean(scores), dict(zip("abcdef", scores, strict=False)))


def test_a_lead_that_may_be_chance_does_not_replace_the_start():
    assert offer(choice := BestCheckpoint(), 0, [50, 60, 70, 80])
    assert not offer(choice, 1, [90, 55, 65, 80]) and not offer(choice, 2, [50, 60, 70, 80])
    assert choice.best == {"step": 0, "score": 65}
    assert offer(choice, 3, [52, 63, 72, 82]) and not offer(choice, 4, [51, 61, 71, 81])
    assert choice.best["step"] == 3 and choice.start["score"] == 65


def test_a_like_lead_counts_on_many_records():
    for count, taken in (10, False), (400, True):
        keys, choice = list(map(str, range(count))), BestCheckpoint()
        choice.offer(0, 50, dict.fromkeys(keys, 50))
        assert choice.offer(1, 52, dict(zip(keys, [82, 22] * (count // 2), strict=True))) == taken


def test_one_record_proves_nothing():
    assert offer(choice := BestCheckpoint(), 0, [10]) and not offer(choice, 1, [90])


def test_without_a_start_any_lead_counts():
    assert offer(choice := BestCheckpoint(), 5, [50, 50]) and offer(choice, 6, [90, 11])
    assert not offer(choice, 7, [90, 11])
