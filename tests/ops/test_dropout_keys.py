import jax
import numpy as np
import pytest

from omnistvg_jax.ops import dropout_keys


def test_masks_keep_their_share_and_are_unrelated_across_seeds_steps_layers_and_neighbours():
    keys = [dropout_keys.for_step(seed, step) for seed in (0, 1) for step in (0, 1, 2)]
    keys += [jax.random.fold_in(keys[0], layer) for layer in (0, 1)] + [*jax.random.split(keys[0])]
    masks = [np.asarray(jax.random.bernoulli(key, 0.9, (16, 128, 128))) for key in keys]
    assert [mask.mean() for mask in masks] == pytest.approx([0.9] * len(masks), abs=0.003)
    masks += [np.roll(masks[0], 1, axis) for axis in range(3)]
    correlations = np.corrcoef([mask.ravel() for mask in masks]) - np.eye(len(masks))
    assert np.abs(correlations).max() < 0.01  # Five standard errors.


def test_dropping_the_first_video_leaves_the_others_their_masks():
    keys = (
        dropout_keys.for_videos(dropout_keys.for_step(0, 0), np.int32(x)) for x in ([4, 5], [-1, 5])
    )
    np.testing.assert_array_equal(*(jax.random.bernoulli(key, 0.5, (2, 64))[1] for key in keys))
