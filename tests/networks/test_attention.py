"""No GPU is needed: XLA stands in for cuDNN's kernel, and the real call is only lowered."""

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.inference.batching import Batcher
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.attention import Attention, BlockSpec
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep
from tests import helpers


@pytest.mark.parametrize("restriction", ["mask", "groups"])
def test_the_fused_kernel_is_asked_for_the_same_attention(restriction, monkeypatch):
    rng, real, calls = np.random.default_rng(0), jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation, **options):
        calls.append(implementation)
        return real(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    x = rng.normal(size=(2, 3, 128, 16)).astype(np.float32)
    options = {
        "mask": {"mask": rng.random((2, 1, 1, 1, 128)) < 0.7},
        "groups": {"groups": rng.integers(9, size=(2, 3, 128)), "bias": rng.random((2, 128, 128))},
    }[restriction]
    plain, fused = (Attention(BlockSpec(16, 2, 0, fused=on)) for on in (False, True))
    variables = plain.init(jax.random.key(0), x, x, x)
    expected = plain.apply(variables, x, x, x, **options)
    assert helpers.relative_error(fused.apply(variables, x, x, x, **options), expected) < 1e-4
    assert calls == ["cudnn"]


@pytest.mark.slow
def test_the_papers_steps_lower_for_cuda_with_fused_attention(monkeypatch):
    monkeypatch.setattr(precision, "is_recent_nvidia", lambda: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    # A host callback can be lowered only for a platform that is present.
    config, devices = settings.override(settings.load("omnitube"), {"matcher": "device"}), Devices()
    model = tasks.for_config(config).model
    batch = model.random_batch(np.random.default_rng(0), devices.count, 8)
    training, _ = TrainStep(model, Optimizer(config.optimizer, 10, 2), devices).trace(batch)
    inference = Batcher(model, 1, devices).infer.trace(model.shapes, batch.inputs)

    for traced, kernels in [(training, 12), (inference, 12 + 6)]:  # Swin's blocks, the encoder's.
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert program.count("@CustomSPMDPartitioning") == kernels
        assert "xbf16>" in program


def test_windows_taken_in_turns_give_the_same_result(monkeypatch):
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 8)).astype(np.float32)
    groups, layer = (x[..., 0] > 0).astype(int), Attention(BlockSpec(8, 2, 0))
    whole, params = layer.init_with_output(jax.random.key(0), x, x, x, groups=groups)
    monkeypatch.setattr("omnistvg_jax.networks.attention._MOST_LOGITS", 120)
    traced = jax.jit(layer.apply).trace(params, x, x, x, groups=groups)
    assert "length=3" in str(traced.jaxpr)
    np.testing.assert_allclose(layer.apply(params, x, x, x, groups=groups), whole, atol=1e-5)
