import numpy as np
import pytest

from omnistvg_jax import settings, tasks
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.ops import windows
from omnistvg_jax.pipelines.records import MomentSample

WINDOWS = [(0, 20), (10, 30), (20, 40), (30, 50)]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([(5, 20), (10, 30), (20, 34), (45, 48)], [[0, 1, 2], [3]]),
        ([(0, 20), (14, 18), (20, 40), (30, 50)], [[1], [0], [2, 3]]),  # The surest is not cut.
        ([(2, 4), (22, 30), (36, 40), (31, 33)], [[1], [0], [2], [3]]),  # The next disagrees.
    ],
)
def test_only_an_event_that_is_cut_and_goes_on_is_joined(spans, expected):
    seen = np.stack([WINDOWS, spans], 1)
    assert windows.group_by_event(seen, [0.5, 0.9, 0.4, 0.1]) == expected


def test_rgtr_finds_a_moment_that_is_longer_than_its_window():
    model, passes = tasks.for_config(settings.load("rgtr:demo")).model, []
    for start, end in WINDOWS:
        spans = (np.array([[5, 44], [start, start + 1]]).clip(start, end) - start) / 20
        passes.append((slice(start, end), (spans, np.array([0.9, 0.1]), np.zeros(20))))
    question = MomentSample("", np.zeros((50, 1)), np.zeros((1, 1)), 1.0, 50.0)
    best, second = model.decode(question, passes, DecodeOptions()).moments[:2]
    assert best.tolist() == [5, 44, 0.9] and second[2] == 0.1
