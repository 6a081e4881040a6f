import flax.linen as nn
import jax
import numpy as np

from omnistvg_jax.models import variables
from omnistvg_jax.networks.repetition import traced_once
from omnistvg_jax.ops import dropout_keys

calls = []


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        calls.append(self.name)
        return nn.Dropout(0.5, deterministic=not train)(x * self.param("scale", lambda _: 1.0))


class Stack(nn.Module):
    shares: bool

    @nn.compact
    def __call__(self, x, *, train=False):
        layer_type = traced_once(self, Layer, has_dropout=train) if self.shares else Layer
        return [layer_type(name=f"layer_{n}")(x, train=train) for n in range(3)]


def test_identical_layers_are_traced_once_and_keep_their_own_weights_and_masks():
    x, params = np.ones((1, 64), np.float32), {f"layer_{n}/scale": n + 1.0 for n in range(3)}
    assert variables.Initializer(Stack(True), x).shapes.keys() == params.keys()
    calls.clear()
    outputs = jax.jit(lambda: variables.apply(Stack(True), params, x, None))()
    assert calls == ["layer_0"] and np.mean(outputs, (1, 2)).tolist() == [1, 2, 3]
    key = dropout_keys.for_step(0, 0)
    np.testing.assert_array_equal(
        *(variables.apply(Stack(s), params, x, key) for s in (True, False))
    )
