import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from omnistvg_jax.networks import layers
from omnistvg_jax.networks.attention import BlockSpec, FeedForwardBlock
from tests import helpers

SPEC = BlockSpec(8, 2, 32, dropout=0.4, fused=True)


@pytest.mark.parametrize("platform", ["default", "cuda"])
@pytest.mark.parametrize(
    ("ours", "flaxs", "options"),
    [
        (layers.LayerNorm("float32"), nn.LayerNorm(1e-5), {}),
        (
            FeedForwardBlock(SPEC),
            FeedForwardBlock(dataclasses.replace(SPEC, activation=nn.relu)),
            {"train": True},
        ),
    ],
)
def test_values_and_gradients_are_flaxs(ours, flaxs, options, platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, **ways: ways[platform](*x))
    rng, key = np.random.default_rng(0), jax.random.key(0)
    rows = 5 + len(platform)  # Traces are kept by shape.
    x, slope = rng.normal(1, 2, (2, 3, rows, 8)).astype(np.float32)
    shapes = jax.eval_shape(flaxs.init, key, x)
    variables = jax.tree.map(lambda w: rng.normal(size=w.shape).astype("f"), shapes)

    def results(layer):
        y, back = jax.vjp(
            lambda *a: layer.apply(*a, rngs={"dropout": key}, **options), variables, x
        )
        return ravel_pytree((y, back(slope)))[0]

    actual, expected = (jax.jit(results, static_argnums=0)(layer) for layer in (ours, flaxs))
    assert helpers.relative_error(actual, expected) < 1e-5
