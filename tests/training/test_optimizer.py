import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from omnistvg_jax import settings, tasks
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import OptimizerConfig
from omnistvg_jax.training import step as steps
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.state import TrainState

MOMENTS = "moment1", "moment2"


def optimizer(variant="paper", batch_size=32, **fields):
    return Optimizer(
        OptimizerConfig.read(settings.load(f"omnitube:{variant}").optimizer.to_dict() | fields),
        900,
        batch_size,
    )


@pytest.mark.parametrize(
    ("part", "rates"),
    [
        ("encoder", {0: 1e-5, 9: 1e-4, 499: 1e-4, 500: 1e-5}),
        ("appearance", {0: 1e-6, 9: 1e-5, 899: 1e-6}),
        ("text", {0: 1e-6, 9: 1e-5, 603: 1e-5 / 3}),
    ],
)
def test_each_part_follows_its_schedule(part, rates):
    assert {
        n: float(optimizer().learning_rate(part, jnp.int32(n))) for n in rates
    } == pytest.approx(rates)


@pytest.mark.parametrize(
    ("fields", "rates"),
    [
        ({"schedule": "constant"}, {0: 0.01, 99: 1, 899: 1}),
        ({"schedule": "cosine"}, {0: 0.01, 99: 1, 366: 0.75, 633: 0.25, 900: 0}),
        ({"schedule": "inverse_sqrt"}, {0: 0.01, 99: 1, 399: 1 / 2, 899: 1 / 3}),
        ({"schedule": "constant", "cooldown": 0.2}, {720: 1, 810: 0.5, 899: 1 / 180}),
        ({"schedule": "constant", "rate_factor": 3}, {99: 3}),
        ({"schedule": "cosine", "warmup_examples": 999 * 32}, {899: 0.9}),
    ],
    ids=str,
)
def test_a_named_schedule_applies_to_every_part(fields, rates):
    ours = optimizer(**{"warmup_examples": 99 * 32} | fields)
    for part, peak in {"encoder": 1e-4, "text": 1e-5}.items():
        found = {step: float(ours.learning_rate(part, jnp.int32(step))) / peak for step in rates}
        assert found == pytest.approx(rates, abs=1e-5)


def test_updates_are_those_of_pytorchs_adamw_with_clipping():
    torch = pytest.importorskip("torch")
    ours, rng = optimizer("release", weight_decay=0.5, warmup=0.0), np.random.default_rng(0)
    rates = {"encoder/w": 1e-4, "appearance/w": 2e-5}
    params = {path: 0.01 * rng.normal(size=5).astype(np.float32) for path in rates}
    moments = ours.init(params)
    tensors = {path: torch.tensor(value, requires_grad=True) for path, value in params.items()}
    groups = [{"params": [tensors[path]], "lr": rate} for path, rate in rates.items()]
    theirs = torch.optim.AdamW(groups, weight_decay=0.5)
    update = jax.jit(ours.update)
    for step, scale in enumerate((1, 0.01, 100)):
        gradients = {path: scale * rng.normal(size=5).astype(np.float32) for path in rates}
        params, moments = update(
            params, gradients, moments, jnp.int32(step), optax.tree.norm(gradients)
        )
        for path, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[path])
        torch.nn.utils.clip_grad_norm_(tensors.values(), 0.1)
        theirs.step()
    for path, tensor in tensors.items():
        np.testing.assert_allclose(params[path], tensor.detach(), atol=1e-8)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_step_that_is_not_finite_changes_only_the_count(name):
    rng = np.random.default_rng(0)
    params, ema, *moments, gradients = ({"a/w": rng.random((4, 5), "f")} for _ in range(5))
    state = TrainState(jnp.int32(3), params, ema, dict(zip(MOMENTS, moments, strict=True)))
    update = jax.jit(functools.partial(steps.update, optimizer=optimizer("release", name=name)))
    for loss, gradient in (np.nan, 0), (np.inf, 0), (1, np.nan), (1, np.inf):
        gradients["a/w"][0, 0] = gradient
        after, _, applied = update(state, gradients, np.float32(loss))
        assert not applied
        chex.assert_trees_all_equal(after, state.replace(step=jnp.int32(4)))


def test_the_update_needs_no_second_copy_of_the_parameters():
    """The memory search counts on that."""
    params = {f"encoder/w{n}": jax.ShapeDtypeStruct((256, 256), "float32") for n in range(2)}
    update = jax.jit(optimizer().update, donate_argnums=(0, 2))
    lowered = update.lower(
        params, params, dict.fromkeys(MOMENTS, params), np.int32(0), np.float32(1)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 256 * 256 * 4


def test_the_average_spans_the_same_videos_at_any_batch_size():
    def kept(batch_size, step):
        return 1 - float(optimizer(batch_size=batch_size).ema_step_size(jnp.int32(step)))

    assert kept(32, 0) == pytest.approx(0.1)
    assert kept(32, 10**6) == pytest.approx(0.9998)
    assert kept(64, 10**6) == pytest.approx(0.9998**2)


@pytest.mark.parametrize(("scaling", "factor"), [("none", 1), ("sqrt", 2), ("linear", 4)])
def test_a_scaled_rate_warms_up_too(scaling, factor):
    large = optimizer(batch_size=128, scaling=scaling)
    first, warm = (float(large.learning_rate("encoder", jnp.int32(step))) for step in (0, 9))
    assert first == pytest.approx(1e-5 * factor)
    assert warm == pytest.approx(1e-4 * factor)


def test_lamb_scales_the_step_of_a_matrix_to_its_norm_and_leaves_biases_to_adam():
    lamb = optimizer(name="lamb", learning_rate=0.1, warmup=0.0)
    params = {"encoder/kernel": np.full((4, 5), 3, "f"), "encoder/bias": np.full(5, 3, "f")}
    gradients, zeros = (jax.tree.map(f, params) for f in (np.ones_like, np.zeros_like))
    updated, _ = lamb.update(
        params, gradients, dict.fromkeys(MOMENTS, zeros), jnp.int32(0), jnp.float32(5)
    )
    np.testing.assert_allclose(updated["encoder/kernel"], 3 - 0.1 * 3, rtol=1e-5)
    np.testing.assert_allclose(updated["encoder/bias"], 3 - 0.1, rtol=1e-5)


@pytest.mark.parametrize(("scaling", "steps"), [("none", 25), ("sqrt", 50), ("linear", 100)])
def test_the_warm_up_scales_with_the_batch(scaling, steps):
    large = optimizer(batch_size=128, warmup_examples=3200, warmup_scaling=scaling)
    rates = [float(large.learning_rate("encoder", jnp.int32(n))) for n in (0, steps - 1, steps)]
    assert rates == pytest.approx(1e-4 * np.array([1, steps, steps + 1]) / (steps + 1), rel=1e-5)


@pytest.mark.parametrize(
    ("scaled", "betas"), [("none", (0.8, 0.9)), ("beta2", (0.8, 0.81)), ("both", (0.64, 0.81))]
)
def test_a_scaled_beta_forgets_in_one_step_what_two_of_half_the_size_would(scaled, betas):
    large = optimizer(batch_size=64, beta1=0.8, beta2=0.9, scaled_betas=scaled)
    ones, zeros = {"a/w": np.ones(1, "f")}, {"a/w": np.zeros(1, "f")}
    _, state = large.update(ones, zeros, dict.fromkeys(MOMENTS, ones), jnp.int32(0), jnp.float32(1))
    assert [state[name]["a/w"].item() for name in MOMENTS] == pytest.approx(betas)


def test_betas_are_refused_beside_an_optimiser_that_would_ignore_them():
    config = settings.load_config("omnitube:demo", {"optimizer.scaled_betas": "both"})
    config.code.optimizer = "optax:lion"
    with pytest.raises(UserError, match="scaled_betas is not used beside"):
        Optimizer.from_recipe(tasks.for_config(config).config, 1, 1)


def test_muon_orthogonalises_the_steps_of_kernels_and_leaves_the_rest_to_adam():
    fields = {"optimizer.name": "muon", "optimizer.warmup": 0, "optimizer.clip_norm": 1e9}
    recipe = tasks.for_config(settings.load_config("omnitube", fields)).config
    muon, rng = Optimizer.from_recipe(recipe, 900, 32), np.random.default_rng(0)
    kernels = {"encoder/kernel": (16, 16), "appearance/kernel": (2, 2, 4, 16)}
    others = {"encoder/embedding": (16, 16), "encoder/bias": (16,), "head/kernel": (16, 4)}
    params = {path: np.zeros(shape, "f") for path, shape in (kernels | others).items()}
    gradients = {path: rng.normal(size=params[path].shape).astype("f") for path in others}
    rotation = np.linalg.qr(rng.normal(size=(16, 16)))[0].astype("f")
    stretched = rotation * np.geomspace(1, 30, 16, dtype="f")
    gradients |= {path: stretched.reshape(shape) for path, shape in kernels.items()}
    state = jax.jit(muon.init)(params)
    updated, _ = jax.jit(muon.update)(params, gradients, state, np.int32(0), np.float32(1))
    for path, rate in zip(kernels, (1e-4, 1e-5), strict=True):
        # Five Newton-Schulz iterations bring each singular value only near to 1.
        stretch = -rotation.T @ np.reshape(updated[path], (16, 16)) / (rate * 0.2 * 16**0.5)
        np.testing.assert_allclose(stretch, np.eye(16), atol=0.35)
    for path in others:  # With Nesterov momentum, Adam's first step is 1 + 0.9 / 1.9 of the rate.
        expected = -1e-4 * (0.9 / 1.9 + 1) * np.sign(gradients[path])
        np.testing.assert_allclose(updated[path], expected, rtol=1e-3)
