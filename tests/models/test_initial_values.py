import chex
import flax.linen as nn
import jax
import numpy as np

from omnistvg_jax.models import variables

INITIALISERS = {
    "truncated": nn.initializers.he_normal(),
    "normal": nn.initializers.normal(0.02),
    "uniform": nn.initializers.xavier_uniform(),
    "orthogonal": nn.initializers.orthogonal(),
    "constant": nn.initializers.constant(-6.0),
}


class Parameters(nn.Module):
    kinds: tuple
    shapes: tuple

    @nn.compact
    def __call__(self, x):
        for kind in self.kinds:
            for shape in self.shapes:
                self.param(f"{kind}{shape}", INITIALISERS[kind], shape)
        return x


def test_small_and_large_arrays_get_the_values_that_flax_draws():
    network = Parameters(tuple(INITIALISERS), ((3, 7), (2, 33_000)))
    expected = jax.jit(network.init)(jax.random.key(5, impl="rbg"), np.ones(1))["params"]
    init = variables.Initializer(network, np.ones(1))
    chex.assert_trees_all_close(init(5), expected, atol=1e-6)
    del expected["normal(3, 7)"]
    chex.assert_trees_all_close(init(5, without={"normal(3, 7)"}), expected, atol=1e-6)


def test_small_arrays_of_new_shapes_compile_nothing(caplog):
    def initialise(*shapes):
        variables.Initializer(
            Parameters(("truncated", "normal", "uniform", "constant"), shapes), np.ones(1)
        )(0)

    initialise((2, 3))
    with jax.log_compiles():
        initialise((11, 13), (3, 3, 17, 19))
        assert "Compiling" not in caplog.text
        initialise((263, 269))
    assert "Compiling" in caplog.text
