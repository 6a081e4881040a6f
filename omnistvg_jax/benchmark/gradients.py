"""Compares losses and gradients, as the devices compute them, with a plain reference.

The reference runs in float32 on the CPU, with the plain attention, with JAX's own gradients in
place of this package's, and with the compiler's fusions and optimisations off.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from omnistvg_jax.core import hosts, xla_workarounds
from omnistvg_jax.core.arrays import Batch, Params, pad, stack
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.models.base import Model, with_model_fields
from omnistvg_jax.networks import own_gradients, precision
from omnistvg_jax.networks.attention import Attention, BlockSpec
from omnistvg_jax.ops import dropout_keys, matching
from omnistvg_jax.training import state as states
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep
from omnistvg_jax.training.step import Objective

# Of each array's norm. In float32, a ReLU's input that rounds to the other side of 0 gives most.
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.05}
_UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "fusion,dot-library-rewriter,library-rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_WIDTH, _HEADS, _TOKENS, _FEW = 64, 2, 128, 10
Check = dict[str, Any]


def check_reductions() -> Check:
    """A faulty fusion in some releases of XLA gets this wrong on a CPU (jax#39103)."""
    points = np.zeros((2**15 + 1, 3), np.float32)
    points[:, 0] = np.arange(len(points))
    squares = jax.vmap(lambda point: jnp.sum((jnp.eye(3) @ point) ** 2))
    options = xla_workarounds.compiler_options(jax.default_backend())
    with jax.default_matmul_precision("highest"):
        found = np.asarray(jax.jit(squares, compiler_options=options)(points))
    error = float(np.abs(found[1:] / points[1:, 0] ** 2 - 1).max())
    return {"passed": error < 1e-5, "largest_error": error}


def attention_checks() -> Iterator[tuple[str, Callable[[], Check]]]:
    """Yields a check of each way in which these devices compute attention, in training's type.

    Whole models cannot be compared in bfloat16, whose rounding changes the matcher's choices.
    """
    dtype, rng = precision.resolve_dtype("auto"), np.random.default_rng(0)
    plain = BlockSpec(_WIDTH, _HEADS, _WIDTH, dropout=0.25, dtype=dtype)
    padding = np.arange(_TOKENS) < np.array([[_TOKENS, 90], [7, 64]])[..., None, None, None]
    windows = {
        "groups": rng.integers(9, size=(2, 2, _TOKENS)),
        "bias": rng.standard_normal((_HEADS, _TOKENS, _TOKENS), np.float32),
    }
    cases: dict[str, dict[str, Any]] = {
        "with padding": {"mask": padding},
        "with padding and dropout": {"mask": padding, "train": True},
        "in Video Swin's windows": windows,
    }
    paths = {"plain": plain}
    if precision.is_recent_nvidia():
        paths["cuDNN's"] = fused = dataclasses.replace(plain, fused=True)
        few = {"mask": padding[..., :_FEW], "train": True}
        yield "attention among few tokens", partial(_of_layer, fused.for_few_tokens(), _FEW, few)
    for path, spec in paths.items():
        for case, options in cases.items():
            yield f"{path} attention {case}", partial(_of_layer, spec, _TOKENS, options)


def _of_layer(spec: BlockSpec, tokens: int, options: dict[str, Any]) -> Check:
    x, target = np.random.default_rng(0).standard_normal((2, 2, 2, tokens, _WIDTH), np.float32)
    reference = dataclasses.replace(spec, dtype=jnp.float32, fused=False, spelled_out=False)
    shapes = jax.eval_shape(Attention(reference).init, jax.random.key(0), x, x, x)["params"]
    zeros = {
        name: np.zeros(s.shape) for name, s in traverse_util.flatten_dict(shapes, sep="/").items()
    }
    arrays = _shaken(zeros, _WIDTH**-0.5) | {"input": x}
    arrays |= {"logit_bias": options["bias"]} if "bias" in options else {}

    def run(layer: nn.Module, dtype: Any) -> Callable[[Params], Any]:
        def loss(arrays: Params) -> jax.Array:
            params = traverse_util.unflatten_dict(arrays, sep="/")
            x, bias = params.pop("input").astype(dtype), params.pop("logit_bias", None)
            rngs, given = {"dropout": dropout_keys.for_step(0, 0)}, options | {"bias": bias}
            y = layer.apply({"params": params}, x, x, x, rngs=rngs, **given)
            return jnp.square(jnp.asarray(y, jnp.float32) - target).mean()

        return jax.value_and_grad(loss)

    with jax.default_matmul_precision("highest" if spec.dtype == jnp.float32 else "default"):
        found = jax.jit(run(Attention(spec), spec.dtype))(arrays)
    expected = _reference(run(Attention(reference), jnp.float32), arrays)
    return _compared(found, expected, np.dtype(spec.dtype).name)


def check_model(model: Model, frames: int) -> Check:
    """Checks the trainer's own step in float32, with a short video and a spare row in its batch."""
    model, devices = (
        with_model_fields(model, dtype="float32"),
        Devices(fsdp=model.config.parallel.fsdp),
    )
    config, videos = model.config, 2
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        trained, frozen = states.split_frozen(jax.device_get(model.init(config.seed)), model)
    trained = _shaken(trained, 0.01)  # A head that starts at zero would hide all before it.
    [places] = devices.batch_indices(videos + 1, 1)
    batch = _padded_batch(model, frames, np.where(places < videos, places, -1))
    step = TrainStep(model, Optimizer(config.optimizer, 1, videos), devices)
    with jax.default_matmul_precision("highest"):
        params, fixed, first = devices.put((trained, frozen, np.int32(0)))
        found = step.gradients(params, fixed, first, [step.put(hosts.local_batch(batch))])
    plain = with_model_fields(model, remat=False, fused_attention=False)

    def reference(trained: Params, frozen: Params, batch: Batch) -> tuple[jax.Array, Params]:
        given = videos, frozen, jnp.int32(0), jnp.uint32(config.seed), batch
        share = Objective(plain, matching.match_on_host, lambda x: x, *given).gradients(trained, [])
        return share.terms["loss"], share.gradients

    expected = _reference(reference, trained, frozen, jax.tree.map(lambda x: x[:videos], batch))
    return _compared((found.terms["loss"], found.gradients), expected, "float32")


def _padded_batch(model: Model, frames: int, places: np.ndarray) -> Batch:
    rng = np.random.default_rng(0)
    whole, short = (model.fake_example(rng, length) for length in (frames, frames - 1))
    short = jax.tree.map(lambda x, like: pad(np.asarray(x), *np.shape(like)), short, whole)
    return stack([whole, short], len(places)).replace(index=places)


def _shaken(params: Params, scale: float) -> Params:
    rng = np.random.default_rng(1)
    return {
        path: (x + scale * rng.standard_normal(x.shape, np.float32)).astype(np.float32)
        for path, x in params.items()
    }


def _reference(function: Callable[..., Any], *arguments: Any) -> Any:
    with own_gradients.switched_off(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.jit(function, compiler_options=_UNOPTIMISED)(*arguments)


def _compared(found: Any, expected: Any, dtype: str) -> Check:
    (loss, gradients), (right_loss, right) = jax.device_get((found, expected))
    norms = {path: float(np.linalg.norm(x)) for path, x in right.items()}
    whole, errors = float(np.linalg.norm(list(norms.values()))), {}
    for path, norm in norms.items():
        # Some are zero but for rounding, such as that of the keys' bias.
        scale = norm if norm > 1e-6 * whole else 0.1 * whole
        errors[path] = float(np.linalg.norm(gradients[path].astype("f") - right[path])) / scale
    errors["loss"] = abs(float(loss) / float(right_loss) - 1)
    worst = max(errors, key=lambda path: np.nan_to_num(errors[path], nan=np.inf))
    return {
        "passed": errors[worst] <= _TOLERANCES[dtype],
        "dtype": dtype,
        "arrays": len(norms),
        "loss_error": errors["loss"],
        "largest_error": errors[worst],
        "in": worst,
        "tolerance": _TOLERANCES[dtype],
    }
