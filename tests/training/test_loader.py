import collections
import itertools
import types

import chex
import jax
import numpy as np
import pytest

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.arrays import Batch, stack
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.pipelines import row_cache
from omnistvg_jax.training.batch_sampler import BatchSampler
from omnistvg_jax.training.loader import Loader
from tests import helpers


def sampler(lengths, batch_size, seed=0):
    summaries = [
        types.SimpleNamespace(key=n, length=int(length)) for n, length in enumerate(lengths)
    ]
    return BatchSampler(
        summaries,
        lambda s, _: slice(0, s.length),
        batch_size=batch_size,
        num_buckets=6,
        fill_buckets=False,
        seed=seed,
    )


def test_every_video_is_seen_equally_often_in_full_batches():
    steps = [sampler(range(2, 12), 4).step(step) for step in range(10)]
    seen = collections.Counter(crop.summary.key for crops, _ in steps for crop in crops)
    assert seen == dict.fromkeys(range(10), 4)
    assert all(crop.length <= frames for crops, frames in steps for crop in crops)


def test_the_seed_changes_the_order():
    assert sampler([5] * 50, 8, seed=0).step(0) != sampler([5] * 50, 8, seed=1).step(0)


def test_batches_depend_on_the_step_alone_and_padding_rows_have_no_index(config):
    config.augment.update(min_crop=0.7, temporal_crop=0.5)
    split = helpers.open_split(config, "train")
    task = tasks.for_config(config).fitted(split)

    def batches(first, indices):
        return list(Loader(task, split).batches(first, 6, np.array([indices])))

    whole = batches(0, [0, 1, 2, -1])
    chex.assert_trees_all_equal(batches(4, [0, 1, 2, -1]), whole[4:])
    second_host = jax.tree.map(lambda leaf: leaf[2:], whole)
    chex.assert_trees_all_equal(batches(0, [2, -1]), second_host)
    assert len({batch.inputs.view.tobytes() for batch in whole}) == 6
    for batch in whole:
        assert batch.index.tolist() == [0, 1, 2, -1]
        frames = np.arange(batch.inputs.frame_mask.shape[1])
        first, last = batch.targets.span[:3].T[..., None]
        assert (batch.targets.box_mask[:3, :, 0] == (frames >= first) & (frames <= last)).all()


@pytest.mark.parametrize("batch_size", [1, 32])
def test_the_papers_recipe_pads_under_15_percent_of_frames_at_lengths_like_bostvgs(batch_size):
    rng, config = np.random.default_rng(0), settings.load("omnitube")
    lengths = rng.gamma(2.5, 29.3, 8106).clip(4, 200).astype(int)
    assert round(lengths.mean()) == 73
    summaries = [
        types.SimpleNamespace(length=n, span=np.sort(rng.integers(n, size=2))) for n in lengths
    ]
    paper = BatchSampler(
        summaries,
        tasks.for_config(config).sample_window,
        batch_size=batch_size,
        num_buckets=config.data.buckets,
        fill_buckets=config.data.fill_buckets,
        seed=0,
    )
    assert len(paper.buckets) == 6
    assert 0 < paper.padding_share() < 0.15
    for crops, frames in map(paper.step, range(200)):
        for crop in crops:
            first, last = crop.summary.span
            assert 0 <= crop.window.start <= first and last < crop.window.stop
            assert crop.window.stop <= crop.summary.length and crop.length <= frames


def test_threads_fill_a_microbatch_with_the_examples_in_order(config, monkeypatch):
    monkeypatch.setattr(Loader, "_threads", 2)  # One reads three rows, and the other two.
    config.train.batch_size = 10
    split = helpers.open_split(config, "train")
    loader = Loader(tasks.for_config(config).fitted(split), split)
    indices = np.arange(10, dtype=np.int32).reshape(2, 5)
    found = list(loader.batches(1, 3, indices))
    for batch, (step, rows) in zip(found, itertools.product((1, 2), indices), strict=True):
        frames = batch.inputs.frame_mask.shape[1]
        expected = stack([loader.example(step, index, frames) for index in rows], 5)
        chex.assert_trees_all_equal(batch, expected, strict=True)


def test_examples_of_different_shapes_are_refused_and_not_broadcast(config, monkeypatch):
    split = helpers.open_split(config, "train")
    loader = Loader(tasks.for_config(config).fitted(split), split)
    monkeypatch.setattr(
        loader, "example", lambda _, n, __: Batch(np.ones(2 - n), None, np.int32(n))
    )
    with pytest.raises(UserError, match="to the same shapes"):
        next(loader.batches(0, 1, np.array([[0, 1]], np.int32)))


def test_small_rows_are_read_once_while_they_fit_and_cannot_be_changed(monkeypatch):
    monkeypatch.setattr(row_cache, "_MAX_BYTES", 100)
    monkeypatch.setattr(row_cache, "_MAX_ROW_BYTES", 50)
    reads = collections.Counter()

    class Rows:
        def __getitem__(self, index):
            reads[index] += 1
            return {"values": np.zeros([60, 40, 40, 40][index], np.uint8)}

    rows = row_cache.CachedRows(Rows())
    for index in [0, 1, 2, 3] * 3:
        values = rows[index]["values"]
        assert not values.any()
        values += 1
    assert reads == {0: 3, 1: 1, 2: 1, 3: 3}
