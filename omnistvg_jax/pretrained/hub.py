"""Builds frozen towers from the config and the weights of a Hugging Face model."""

import functools
import itertools
import json
import pathlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from omnistvg_jax.core import hub_files, optional, storage
from omnistvg_jax.core.arrays import stack
from omnistvg_jax.core.batching import Batcher
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.formats import weight_files
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.backbones import clip
from omnistvg_jax.pretrained import convert
from omnistvg_jax.pretrained.layouts import Layout


def canonical_name(source: str) -> str:
    """Returns a hub name unchanged, and a folder as an absolute path."""
    path = pathlib.Path(source).expanduser()
    return str(path.resolve()) if source and path.is_dir() else source


def identity(source: str, *, dated: bool = True) -> str:
    """Returns a digest that changes with the weights and, if `dated`, with their file's date."""
    return storage.fingerprint_files([weight_files.locate(source)], dated=dated)


def read_fields(source: str, *model_types: str) -> dict[str, Any]:
    """Returns the config.json of a model, which must be of one of those types."""
    try:
        folder = pathlib.Path(hub_files.folder(source, "config.json"))
        fields = json.loads((folder / "config.json").read_bytes())
        if not (isinstance(fields, dict) and (model_type := fields.get("model_type"))):
            raise ValueError("it has no config.json that names a model_type.")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {source!r} as a Hugging Face name or folder: {str(error).splitlines()[0]}"
        ) from error
    if model_type not in model_types:
        raise UserError(f"{source} is a {model_type} model, not {' or '.join(model_types)}.")
    return fields


def read_config(source: str, *model_types: str) -> Any:
    """Returns that file as a transformers config, with the defaults of the fields that it omits."""
    fields = read_fields(source, *model_types)
    transformers = optional.require("transformers", "A pretrained encoder")
    try:
        # `AutoConfig.from_pretrained` would warn of defaults that the model does not use.
        return transformers.AutoConfig.for_model(**fields)
    except ValueError as error:
        raise UserError(f"Cannot read the config of {source!r}: {first_line(error)}.") from error


def text_tower(config: Any) -> clip.TextTower:
    text = config.text_config
    spec = _tower_spec(text, text.max_position_embeddings)
    return clip.TextTower(spec, text.vocab_size, causal=config.model_type != "siglip")


def vision_tower(config: Any, *, low_precision: bool = False) -> clip.VisionTower:
    """With `low_precision`, the tower computes in bfloat16 on devices where that is faster."""
    vision, class_token = config.vision_config, config.model_type not in ("siglip", "smolvlm")
    positions = class_token + (vision.image_size // vision.patch_size) ** 2
    spec = _tower_spec(vision, positions, **(low_precision_options() if low_precision else {}))
    return clip.VisionTower(spec, vision.patch_size, class_token)


def low_precision_options() -> dict[str, Any]:
    """Returns the fields of a `BlockSpec` that select bfloat16 on devices where that is faster."""
    dtype = precision.resolve_dtype("auto")
    return {"dtype": dtype, "bfloat16_matmuls": precision.use_cpu_bfloat16()}


def _tower_spec(config: Any, positions: int, **options: Any) -> clip.TowerSpec:
    if config.hidden_act not in clip.ACTIVATIONS:
        raise UserError(f"Towers with the activation {config.hidden_act!r} are not supported.")
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    block = BlockSpec(*sizes, activation=clip.ACTIVATIONS[config.hidden_act], **options)
    return clip.TowerSpec(block, config.num_hidden_layers, positions, config.layer_norm_eps)


class Tower:
    """A Flax module with published weights, which a `Batcher` runs on one device or several.

    The weights are downloaded at once, but are read only when the tower is first used.
    """

    def __init__(
        self,
        module: nn.Module,
        source: str,
        layout: Layout,
        example: Any,
        *,
        part: str = "",
        devices: Devices | None = None,
    ) -> None:
        """`example` is one unbatched input, or a tuple. `part` is the module's path in `layout`."""

        def apply(params: Any, inputs: Any) -> Any:
            return module.apply({"params": params}, *jax.tree.leaves(inputs))

        def load() -> Any:
            params = _read_params(module, file, layout, example, part, source)
            return jax.device_put(params, used.replicated)

        file, used = weight_files.locate(source), devices or Devices(jax.local_devices()[:1])
        self._params, self._loading = functools.cache(load), threading.Lock()
        self._batcher = functools.cache(lambda per_device: Batcher(apply, per_device, used))

    def __call__(self, examples: Iterable[Any], per_device: int = 1) -> Iterator[Any]:
        """Yields the outputs for each example, in order. The examples must have the same shape."""
        for first in (numbered := enumerate(examples)):  # With no example, nothing is loaded.
            with self._loading:
                params = self._params()
            results = self._batcher(per_device)(params, itertools.chain([first], numbered))
            yield from (outputs for _, outputs in results)


def _read_params(
    module: nn.Module, file: pathlib.Path, layout: Layout, example: Any, part: str, source: str
) -> Any:
    inputs = jax.tree.leaves(stack([example], 1))
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
    expected = traverse_util.flatten_dict({part: shapes} if part else shapes, sep="/")
    tensors = weight_files.read(file, lambda name: convert.is_needed(name, layout, expected))
    spec = getattr(getattr(module, "vision", module), "spec", None)
    # These kernels are cast once, rather than in every call.
    halved = ["layer_*/kernel", "vision/layer_*/kernel"]
    halved *= bool(spec and spec.block.matmul_dtype == jnp.bfloat16)
    flat = convert.convert(tensors, layout, expected, source, bfloat16=halved).params
    params = traverse_util.unflatten_dict(flat, sep="/")
    return params[part] if part else params
