import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax.ops import boxes, buckets, linking, matching


def test_iou_and_giou_by_hand():
    a, b, far = np.array([[0, 0, 2, 2], [1, 1, 3, 3], [4, 0, 6, 2]], float)
    assert boxes.iou(a, b) == pytest.approx(1 / 7)
    assert boxes.generalized_iou(a, b) == pytest.approx(1 / 7 - 2 / 9)
    assert boxes.generalized_iou(a, far) == pytest.approx(-1 / 3)


@pytest.mark.parametrize("name", matching.MATCHERS)
def test_the_matcher_finds_the_cheapest_assignment_of_real_targets(name):
    rng = np.random.default_rng(0)
    cost, mask = rng.random((20, 4, 3), np.float32), rng.random((20, 3)) < 0.6
    found = np.asarray(jax.jit(matching.MATCHERS[name])(cost, mask))
    for matrix, real, queries in zip(cost, mask, found, strict=True):
        targets = np.flatnonzero(real)
        options = itertools.permutations(range(4), len(targets))
        assert tuple(queries[real]) == min(options, key=lambda q: matrix[list(q), targets].sum())
    assert (found[~mask] == -1).all()


@given(st.integers(1, 9), st.integers(0, 1000))
def test_the_best_span_is_the_best_of_all_ordered_pairs(length, seed):
    logits = np.random.default_rng(seed).normal(size=(length, 3))
    pairs = itertools.combinations_with_replacement(range(length), 2)
    best = max(
        pairs, key=lambda p: logits[p[0], 0] + logits[p[1], 1] + logits[p[0] : p[1] + 1, 2].sum()
    )
    assert linking.best_span(logits[:, :2], logits[:, 2]) == best


def test_linking_keeps_two_classes_apart_as_they_cross_and_change_queries():
    x = np.array([[0.3, 0.7], [0.45, 0.55], [0.55, 0.45], [0.7, 0.3]])
    cxcywh = np.stack([x, *np.full((3, 4, 2), 0.3)], axis=-1)
    shuffle = np.array([[0, 1], [1, 0], [1, 0], [0, 1]])
    order = linking.link_queries(cxcywh[np.arange(4)[:, None], shuffle], np.eye(2)[shuffle])
    np.testing.assert_array_equal(order, shuffle)


def test_boxes_are_linear_between_unevenly_spaced_samples():
    filled = linking.interpolate(np.array([1, 3, 7]), np.array([[0.0], [2], [10]]), 0, 9)
    np.testing.assert_allclose(filled[:, 0], [0, 0, 1, 2, 4, 6, 8, 10, 10])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=20), st.integers(1, 3))
def test_no_other_buckets_pad_less(lengths, most):
    def padded(sizes):
        return sum(buckets.padded_length(length, sizes) for length in lengths)

    chosen = buckets.optimal_lengths(lengths, most)
    others = itertools.combinations_with_replacement(sorted(set(lengths)), most - 1)
    assert len(chosen) <= most
    assert padded(chosen) == min(padded([*sizes, max(lengths)]) for sizes in others)


def test_an_error_in_the_host_matcher_stops_the_program(monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(matching, "_solve", fail)
    with pytest.raises(Exception, match="no room"):
        np.asarray(jax.jit(matching.match_on_host)(np.eye(2), np.ones(2, bool)))


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpy as np
from omnistvg_jax.ops.matching import match_on_host

@jax.jit
def match(x):
    return match_on_host(jnp.tanh(x @ x.mT)[..., :10], jnp.ones((34, 10), bool)).sum() + x.sum()

x = jnp.array(np.random.default_rng(0).random((34, 112, 32), "f"))
for step in range(1500):
    float(match(x + step))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_host_matcher_does_not_deadlock_on_one_core():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], env=environment, check=True, timeout=120)
