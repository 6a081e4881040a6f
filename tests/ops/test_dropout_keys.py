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
