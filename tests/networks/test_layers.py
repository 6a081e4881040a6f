import dataclasses

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from omnistvg_jax.networks import layers
from omnistvg_jax.networks.attention import BlockSpec, FeedForwardBlock
from omnistvg_jax.networks.rgtr.gru import Gru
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


def test_the_gru_has_the_parameters_and_results_of_flaxs():
    x = np.random.default_rng(0).standard_normal((3, 5, 8), np.float32)
    lengths, cell = np.array([1, 5, 3]), nn.GRUCell(8, bias_init=nn.initializers.normal(1))
    theirs = nn.RNN(cell, return_carry=True)
    params = theirs.init(jax.random.key(0), x)["params"]["cell"]
    own = jax.eval_shape(Gru().init, jax.random.key(0), x, lengths)["params"]
    chex.assert_trees_all_equal_shapes(own, params)

    def results(read):
        state, back = jax.vjp(read, params, x)
        return state, back(x[:, 0])

    chex.assert_trees_all_close(
        results(lambda params, x: Gru().apply({"params": params}, x, lengths)),
        results(lambda p, x: theirs.apply({"params": {"cell": p}}, x, seq_lengths=lengths)[0]),
        atol=1e-5,
    )


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_a_convolution_has_jaxs_gradients(size, stride, platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **ways: ways[platform]())
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(s, np.float32) for s in [(2, 5, 6, 3), (size, size, 3, 4)])
    theirs = nn.Conv(4, (size, size), stride, size // 2, use_bias=False)
    right, right_back = jax.vjp(lambda x, k: theirs.apply({"params": {"kernel": k}}, x), x, kernel)
    with jax.disable_jit():
        y, back = jax.vjp(lambda x, k: layers.convolve(x, k, stride), x, kernel)
        chex.assert_trees_all_close((y, back(right)), (right, right_back(right)), atol=1e-3)
