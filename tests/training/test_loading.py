import collections
import types

import chex
import jax
import numpy as np
import pytest

from omnistvg_jax import settings, tasks
from omnistvg_jax.training.batch_sampler import BatchSampler
from omnistvg_jax.training.loader import Loader
from tests import helpers


def schedule(lengths, batch_size, seed=0):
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
    steps = [schedule(range(2, 12), 4).step(step) for step in range(10)]
    seen = collections.Counter(slot.summary.key for slots, _ in steps for slot in slots)
    assert seen == dict.fromkeys(range(10), 4)
    assert all(slot.length <= frames for slots, frames in steps for slot in slots)


def test_the_seed_changes_the_order():
    assert schedule([5] * 50, 8, seed=0).step(0) != schedule([5] * 50, 8, seed=1).step(0)


def test_batches_depend_on_the_step_alone_and_spare_rows_have_no_place(config):
    config.augment.update(min_crop=0.7, temporal_crop=0.5)
    split = helpers.open_split(config, "train")
    task = tasks.for_config(config).fitted(split)

    def batches(first, places):
        return list(Loader(task, split).batches(first, 6, np.array([places])))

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
    planned = BatchSampler(
        summaries,
        tasks.for_config(config).sample_window,
        batch_size=batch_size,
        num_buckets=config.data.buckets,
        fill_buckets=config.data.fill_buckets,
        seed=0,
    )
    assert len(planned.buckets) == 6
    assert 0 < planned.padding_share() < 0.15
    for slots, frames in map(planned.step, range(200)):
        for slot in slots:
            first, last = slot.summary.span
            assert 0 <= slot.window.start <= first and last < slot.window.stop
            assert slot.window.stop <= slot.summary.length and slot.length <= frames
