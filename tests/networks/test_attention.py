"""No GPU is needed: XLA stands in for cuDNN's kernel, and the real call is only lowered."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.flatten_util import ravel_pytree

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.batching import Batcher
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.models.base import fake_batch
from omnistvg_jax.networks import cudnn_check, precision
from omnistvg_jax.networks.attention import Attention, AttentionBlock, BlockSpec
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


def flax_attention(variables, x, *, rngs, train=False, mask=True, groups=None, bias=0):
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


@pytest.mark.parametrize("kernel", ["explicit", "cudnn"])
@pytest.mark.parametrize("case", ["mask", "dropout", "groups"])
def test_each_kernel_gives_flaxs_attention_and_gradients(kernel, case, cudnn_calls):
    rng, rngs = np.random.default_rng(0), {"dropout": jax.random.key(1)}
    x, cotangent = rng.normal(size=(2, 2, 2, 128, 16)).astype(np.float32)
    options = {"mask": rng.random((2, 1, 1, 1, 128)) < 0.7}
    bias = None
    if case == "groups":
        options, bias = {"groups": rng.integers(9, size=(2, 2, 128))}, x[0, :2] @ x[1, :2].mT / 4
    layer = Attention(BlockSpec(16, 2, 0, 0.3, fused=kernel == "cudnn"))
    shapes = jax.eval_shape(Attention(BlockSpec(16, 2, 0)).init, jax.random.key(0), x, x, x)
    variables = jax.tree.map(lambda w: rng.normal(size=w.shape).astype("f") / 4, shapes)

    @functools.partial(jax.jit, static_argnums=0)
    def results(apply, options, cotangent, *arrays):
        def run(variables, x, bias):
            return apply(variables, x, bias=bias, rngs=rngs, train=case == "dropout", **options)

        y, backward = jax.vjp(run, *arrays)
        found = backward(cotangent)
        return y, *jax.tree.leaves(found[1:]), ravel_pytree(found[0])[0]

    arrays = options, cotangent, variables, x, bias
    ours = results(lambda w, x, **more: layer.apply(w, x, x, x, **more), *arrays)
    for actual, expected in zip(ours, results(flax_attention, *arrays), strict=True):
        assert helpers.relative_error(actual, expected) < 1e-4
    assert cudnn_calls == ["cudnn"] * (kernel == "cudnn")


def test_a_block_returns_the_attention_weights_that_it_used():
    x, position = np.random.default_rng(0).standard_normal((2, 3, 5, 8), np.float32)
    mask, block = np.arange(5) < [[5], [3], [1]], AttentionBlock(BlockSpec(8, 2, 0))
    variables = jax.jit(block.init)(jax.random.key(0), x)
    params = variables["params"]["attention"]
    query, key = ((x + position) @ params[name]["kernel"] for name in ("query", "key"))
    expected = nn.dot_product_attention_weights(
        query.reshape(3, 5, 2, 4), key.reshape(3, 5, 2, 4), mask=mask[:, None, None]
    )
    weights = block.apply(variables, x, position, mask, method="weights")
    np.testing.assert_allclose(weights, expected.mean(1), atol=1e-6)


def test_a_kernel_that_is_wrong_or_fails_on_the_device_is_not_used(
    cudnn_calls, monkeypatch, caplog
):
    monkeypatch.setattr(precision, "is_recent_nvidia", lambda: True)
    monkeypatch.setattr(cudnn_check, "agrees", cudnn_check.agrees.__wrapped__)
    model = tasks.for_config(settings.load("omnitube")).config.model
    right = jax.nn.dot_product_attention

    def refuse(*_, **__):
        raise RuntimeError("No engine.\nDetails")

    def unmasked(*arrays, mask, **options):
        return right(*arrays, **options)

    for kernel, said in (right, ""), (unmasked, "is off by"), (refuse, "false: No engine."):
        monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
        assert precision.block_spec(model).fused == (not said) == (not caplog.text)
        assert said in caplog.text
        monkeypatch.setattr(cudnn_check, "CASES", cudnn_check.CASES[:1] * 2)  # One suffices now.


@pytest.mark.slow
def test_layers_of_the_papers_size_lower_for_cuda_with_fused_attention(monkeypatch):
    monkeypatch.setattr(precision, "is_recent_nvidia", lambda: True)
    monkeypatch.setattr(cudnn_check, "agrees", lambda: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    fields = {
        "matcher": "device",  # A host callback can be lowered only for a platform that is present.
        "model.appearance.depths": "1,1,1,1",
        "model.motion.depths": "2,1,1,1",
        **dict.fromkeys(["model.text.layers", "model.encoder_layers", "model.decoder_layers"], "1"),
    }
    config, devices = settings.override(settings.load("omnitube"), fields), Devices()
    model = tasks.for_config(config).model
    batch = fake_batch(model, np.random.default_rng(0), devices.count, 8)
    training = TrainStep(model, Optimizer(config.optimizer, 10, 2), devices).trace(batch)
    inference = Batcher(model.infer, 1, devices).infer.trace(model.shapes, batch.inputs)

    for traced, kernels in [(training, 5 + 2), (inference, 5 + 1)]:  # Swin's, the encoder's.
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert program.count("@CustomSPMDPartitioning") == kernels
        assert "xbf16>" in program


def test_windows_processed_in_chunks_give_the_same_result(monkeypatch):
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 8)).astype(np.float32)
    groups, layer = (x[..., 0] > 0).astype(int), Attention(BlockSpec(8, 2, 0))
    whole, params = jax.jit(layer.init_with_output)(jax.random.key(0), x, x, x, groups=groups)
    monkeypatch.setattr("omnistvg_jax.networks.attention_kernels._MAX_LOGITS_PER_VIDEO", 120)
    traced = jax.jit(layer.apply).trace(params, x, x, x, groups=groups)
    assert "length=3" in str(traced.jaxpr)
    chunked = traced.lower().compile()(params, x, x, x, groups=groups)
    np.testing.assert_allclose(chunked, whole, atol=1e-5)
