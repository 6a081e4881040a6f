import types

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language.words import mirror_sentence
from omnistvg_jax.media import sampling
from omnistvg_jax.ops import augment, boxes, linking
from omnistvg_jax.pipelines.labels import sample_labels
from tests import strategies


@pytest.mark.parametrize(("frames", "count"), [(1, 1), (2, 2), (301, 21), (90_000, 200)])
def test_sampling_is_even_and_keeps_both_ends(frames, count):
    ids = sampling.uniform_sampler(2, 200)(types.SimpleNamespace(num_frames=frames, fps=30))
    assert (len(ids), ids[0], ids[-1]) == (count, 0, frames - 1)
    assert np.abs(ids - np.linspace(0, frames - 1, count)).max() <= 0.5


def labels(start, end, *extents):
    tubes = tuple(Tube(0, a, np.array([[n, 0, 100, 50] for n in range(a, b)])) for a, b in extents)
    truth = Grounding("x", 100, 50, 10, 31, start, end, tubes)
    return sample_labels(truth, np.array([0, 10, 20, 30]), 31)


def test_each_object_keeps_its_own_frames():
    found = labels(5, 99, (5, 31), (15, 25), (27, 29))
    assert found["span"].tolist() == [1, 3]
    assert found["box_mask"].T.tolist() == [[0, 1, 1, 1], [0, 0, 1, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(found["boxes_cxcywh"][2, 1], [0.6, 0.5, 0.8, 1], rtol=1e-6)


def test_a_span_between_two_samples_moves_to_the_nearer():
    found = labels(16, 19, (16, 19))
    assert found["span"].tolist() == [2, 2]
    assert found["box_mask"][:, 0].tolist() == [0, 0, 1, 0]


@hypothesis.settings(max_examples=20)
@given(st.integers(0, 10_000))
def test_after_a_crop_and_flip_the_box_still_frames_its_pixels(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 30, 2)
    frames = np.zeros((1, 40, 60, 3), np.uint8)
    frames[0, y : y + 10, x : x + 20] = 255
    box = boxes.to_cxcywh(np.array([[x, y, x + 20, y + 10]]) / [60, 40, 60, 40])
    view = augment.sample_view(box, rng, min_crop=0.5, flip=0.5)
    rows, columns = np.nonzero(np.asarray(augment.frames_in_view(frames, view))[0, ..., 0] > 127)
    lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    moved = boxes.to_xyxy(augment.boxes_in_view(box, view))[0] * [60, 40, 60, 40]
    np.testing.assert_allclose(moved, lit, atol=0.51)


@given(st.integers(0, 10_000))
def test_a_temporal_crop_keeps_the_span(seed):
    window = augment.crop_in_time(10, (3, 6), np.random.default_rng(seed))
    assert 0 <= window.start <= 3 and 7 <= window.stop <= 10


def test_a_flip_exchanges_sides_only():
    mirrored = mirror_sentence("Left of the bright light, turn right.")
    assert mirrored == "right of the bright light, turn left."
    mirrored = mirror_sentence("The leftmost man left the room right away, going rightwards.")
    assert mirrored == "The rightmost man left the room right away, going leftwards."


@hypothesis.given(strategies.annotations(), st.integers(0, 1000))
def test_boxes_come_back_from_a_resize_a_crop_and_a_flip(truth, seed):
    frames = np.arange(truth.num_frames)
    labels = sample_labels(truth, frames, frames[-1] + 1)
    cxcywh = labels["boxes_cxcywh"][truth.start : truth.end, 0]
    view = augment.sample_view(cxcywh, np.random.default_rng(seed), min_crop=0.2, flip=0.5)
    seen = augment.boxes_in_view(cxcywh, view)
    whole = (np.array([0, 0, 1, 1]) - np.tile(view[:2], 2)) / np.tile(view[2:] - view[:2], 2)
    back, size = augment.boxes_in_view(seen, whole), (truth.width, truth.height)
    pixels = linking.pixel_boxes(
        size, frames[truth.start : truth.end], back, truth.start, truth.end
    )
    np.testing.assert_allclose(pixels, truth.tubes[0].boxes_xyxy, atol=0.011)
