import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from omnistvg_jax.networks import layers


@pytest.mark.parametrize(
    ("size", "stride", "platform"), [(3, 1, "cpu"), (3, 2, "cpu"), (7, 2, "cpu"), (3, 2, "default")]
)
def test_a_convolution_has_jaxs_gradients(size, stride, platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    rng, batch = np.random.default_rng(0), len(platform)  # JAX caches traces by shape.
    x = rng.standard_normal((batch, 5, 6, 3), np.float32)
    kernel = rng.standard_normal((size, size, 3, 4), np.float32)
    flaxs = nn.Conv(4, (size, size), stride, size // 2, use_bias=False)

    def value_and_gradients(convolve):
        y, backward = jax.vjp(convolve, x, kernel)
        return y, backward(y)

    compiled = jax.jit(value_and_gradients, static_argnums=0)
    chex.assert_trees_all_close(
        compiled(lambda x, kernel: layers.convolve(x, kernel, stride)),
        compiled(lambda x, kernel: flaxs.apply({"params": {"kernel": kernel}}, x)),
        atol=1e-3,
        rtol=1e-5,
    )
