"""No GPU is needed: XLA stands in for cuDNN's kernel, and the real call is only lowered."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.flatten_util import ravel_pytree

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.inference.batching import Batcher
from omnistvg_jax.models.base import fake_batch
from omnistvg_jax.networks import cudnn_check, precision
from omnistvg_jax.networks.attention import Attention, BlockSpec
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep
from tests import helpers


@pytest.fixture
def cudnn_calls(monkeypatch):
    real, calls = jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation, **options):
        calls.append(implementation)
        return real(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


def by_the_book(variables, x, *, rngs, train=False, mask=True, groups=None, bias=0):
    def dense(name, x):
        return x @ variables["params"][name]["kernel"] + variables["params"][name]["bias"]

    heads = (dense(name, x).reshape(*x.shape[:-1], 2, -1) for name in ("query", "key", "value"))
    if groups is not None:
        mask = groups[..., None, :, None] == groups[..., None, None, :]
    weights = nn.dot_product_attention_weights(next(heads), next(heads), bias=bias, mask=mask)
    weights = Dropping().apply({}, weights, train, rngs=rngs)
    return dense(
        "output", jnp.einsum("...hqs,...shd->...qhd", weights, next(heads)).reshape(x.shape)
    )


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dropout(0.3, deterministic=not train)(x)


@pytest.mark.parametrize(
    ("way", "case"),
    [
        *itertools.product(["plain", "fused"], ["mask", "dropout", "groups"]),
        *itertools.product(["spelled_out"], ["mask", "dropout"]),
    ],
)
def test_each_way_gives_the_same_attention_and_gradients(way, case, cudnn_calls):
    rng, rngs = np.random.default_rng(0), {"dropout": jax.random.key(1)}
    x, slope = rng.normal(size=(2, 2, 3, 128, 16)).astype(np.float32)
    options = {"mask": rng.random((2, 1, 1, 1, 128)) < 0.7, "train": case == "dropout"}
    bias = None
    if case == "groups":
        options, bias = {"groups": rng.integers(9, size=(2, 3, 128))}, x[0, :2] @ x[1, :2].mT / 4
    layer = Attention(
        BlockSpec(16, 2, 0, 0.3, fused=way == "fused", spelled_out=way == "spelled_out")
    )
    shapes = jax.eval_shape(Attention(BlockSpec(16, 2, 0)).init, jax.random.key(0), x, x, x)
    variables = jax.tree.map(lambda w: rng.normal(size=w.shape).astype("f") / 4, shapes)

    def results(apply):
        y, back = jax.vjp(
            lambda w, x, b: apply(w, x, bias=b, rngs=rngs, **options), variables, x, bias
        )
        found = back(slope)
        return y, *jax.tree.leaves(found[1:]), ravel_pytree(found[0])[0]

    ours = jax.jit(lambda: results(lambda w, x, **more: layer.apply(w, x, x, x, **more)))()
    for actual, expected in zip(ours, jax.jit(lambda: results(by_the_book))(), strict=True):
        assert helpers.relative_error(actual, expected) < 1e-4
    assert cudnn_calls == ["cudnn"] * (way == "fused")


def test_a_kernel_that_is_wrong_or_fails_on_the_device_is_not_used(
    cudnn_calls, monkeypatch, caplog
):
    monkeypatch.setattr(precision, "is_recent_nvidia", lambda: True)
    monkeypatch.setattr(cudnn_check, "agrees", cudnn_check.agrees.__wrapped__)
    model, right = (
        tasks.for_config(settings.load("omnitube")).config.model,
        jax.nn.dot_product_attention,
    )

    def refuse(*_, **__):
        raise RuntimeError("No engine.\nDetails")

    def unmasked(*arrays, mask, **options):
        return right(*arrays, **options)

    for kernel, said in (right, ""), (unmasked, "is off by"), (refuse, "false: No engine."):
        monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
        monkeypatch.setattr(
            cudnn_check, "_largest_error", functools.partial(cudnn_check._largest_error)
        )
        assert precision.block_spec(model).fused == (not said) == (not caplog.text)
        assert said in caplog.text


def test_the_way_for_few_tokens_is_compared_too(cudnn_calls, monkeypatch):
    kernel = "omnistvg_jax.networks.attention_kernels.spelled_out"
    monkeypatch.setattr(kernel, lambda query, *_: query)
    monkeypatch.setattr(
        cudnn_check, "_largest_error", functools.partial(cudnn_check._largest_error)
    )
    assert not cudnn_check.agrees.__wrapped__()


@pytest.mark.slow
def test_the_papers_steps_lower_for_cuda_with_fused_attention(monkeypatch):
    monkeypatch.setattr(precision, "is_recent_nvidia", lambda: True)
    monkeypatch.setattr(cudnn_check, "agrees", lambda: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    # A host callback can be lowered only for a platform that is present.
    config, devices = settings.override(settings.load("omnitube"), {"matcher": "device"}), Devices()
    model = tasks.for_config(config).model
    batch = fake_batch(model, np.random.default_rng(0), devices.count, 8)
    training = TrainStep(model, Optimizer(config.optimizer, 10, 2), devices).trace(batch)
    inference = Batcher(model, 1, devices).infer.trace(model.shapes, batch.inputs)

    for traced, kernels in [(training, 12 + 2 * 6), (inference, 12 + 6)]:  # Swin's, the encoder's.
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert program.count("@CustomSPMDPartitioning") == kernels
        assert "xbf16>" in program


def test_windows_taken_in_turns_give_the_same_result(monkeypatch):
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 8)).astype(np.float32)
    groups, layer = (x[..., 0] > 0).astype(int), Attention(BlockSpec(8, 2, 0))
    whole, params = layer.init_with_output(jax.random.key(0), x, x, x, groups=groups)
    monkeypatch.setattr("omnistvg_jax.networks.attention_kernels._MOST_LOGITS", 120)
    traced = jax.jit(layer.apply).trace(params, x, x, x, groups=groups)
    assert "length=3" in str(traced.jaxpr)
    np.testing.assert_allclose(layer.apply(params, x, x, x, groups=groups), whole, atol=1e-5)
