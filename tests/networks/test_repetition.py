import flax.linen as nn
import jax
import numpy as np

from omnistvg_jax.models import variables
from omnistvg_jax.networks.repetition import traced_once
from omnistvg_jax.ops import dropout_keys


def test_identical_layers_are_traced_once_and_keep_their_own_weights_and_masks():
    calls = []

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, *, train):
            calls.append(self.name)
            return nn.Dropout(0.5, deterministic=not train)(x * self.param("scale", lambda _: 1.0))

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x, *, train=False):
            layer_type = traced_once(self, Layer)
            return [layer_type(name=f"layer_{n}")(x, train=train) for n in range(3)]

    x, params = np.ones((1, 64), np.float32), {f"layer_{n}/scale": n + 1.0 for n in range(3)}
    assert variables.Initializer(Stack(), x).shapes.keys() == params.keys()
    calls.clear()
    outputs = jax.jit(lambda key: variables.apply(Stack(), params, x, key))
    outputs = np.array(outputs(dropout_keys.for_step(0, 0)))
    assert calls == ["layer_0"]
    assert outputs.max((1, 2)).tolist() == [2, 4, 6]
    assert len({mask.tobytes() for mask in outputs > 0}) == 3
