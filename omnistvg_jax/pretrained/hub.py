"""Builds frozen towers from the config and the weights of a Hugging Face model."""

import functools
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from omnistvg_jax.core import hub_files, optional, storage
from omnistvg_jax.core.arrays import matches, stack
from omnistvg_jax.core.batching import Batcher
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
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


def read_config(source: str, *model_types: str) -> Any:
    """Returns the transformers config of a model, which must be of one of those types."""
    transformers = optional.require("transformers", "A pretrained encoder")
    try:
        folder = hub_files.folder(source, "config.json")
        # `AutoConfig.from_pretrained` would warn of defaults that the model does not use.
        fields, _ = transformers.PretrainedConfig.get_config_dict(folder)
        if not (model_type := fields.get("model_type")):
            raise ValueError("it has no config.json that names a model_type.")
        if model_type in model_types:
            return transformers.AutoConfig.for_model(**fields)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {source!r} as a Hugging Face name or folder: {str(error).splitlines()[0]}"
        ) from error
    raise UserError(f"{source} is a {model_type} model, not {' or '.join(model_types)}.")


def text_tower(config: Any) -> clip.TextTower:
    text = config.text_config
    spec = _tower_spec(text, text.max_position_embeddings)
    return clip.TextTower(spec, text.vocab_size, causal=config.model_type != "siglip")


def vision_tower(config: Any, *, low_precision: bool = False) -> clip.VisionTower:
    """With `low_precision`, the tower computes in bfloat16 on devices where that is faster."""
    vision, class_token = config.vision_config, config.model_type != "siglip"
    positions = class_token + (vision.image_size // vision.patch_size) ** 2
    options = {
        "dtype": precision.resolve_dtype("auto"),
        "bfloat16_matmuls": precision.use_cpu_bfloat16(),
    }
    spec = _tower_spec(vision, positions, **(options if low_precision else {}))
    return clip.VisionTower(spec, vision.patch_size, class_token)


def _tower_spec(config: Any, positions: int, **options: Any) -> clip.TowerSpec:
    if config.hidden_act not in clip.ACTIVATIONS:
        raise UserError(f"Towers with the activation {config.hidden_act!r} are not supported.")
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    block = BlockSpec(*sizes, activation=clip.ACTIVATIONS[config.hidden_act], **options)
    return clip.TowerSpec(block, config.num_hidden_layers, positions, config.layer_norm_eps)


class Tower:
    """A Flax module with published weights, which a `Batcher` runs on one device or several."""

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

        inputs = jax.tree.leaves(stack([example], 1))
        shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
        expected = traverse_util.flatten_dict({part: shapes} if part else shapes, sep="/")
        tensors = weight_files.read(weight_files.locate(source))
        flat = convert.convert(tensors, layout, expected, source).params
        if (vision := getattr(module, "vision", None)) and vision.spec.block.bfloat16_matmuls:
            kernels = [name for name in flat if matches(name, ["*vision/layer_*/kernel"])]
            flat |= {name: flat[name].astype(jnp.bfloat16) for name in kernels}  # Cast only once.
        params = traverse_util.unflatten_dict(flat, sep="/")
        devices = devices or Devices(jax.local_devices()[:1])
        self._params = jax.device_put(params[part] if part else params, devices.replicated)
        self._batcher = functools.cache(lambda per_device: Batcher(apply, per_device, devices))

    def __call__(self, examples: Iterable[Any], per_device: int = 1) -> Iterator[Any]:
        """Yields the outputs for each example, in order. The examples must have the same shape."""
        results = self._batcher(per_device)(self._params, enumerate(examples))
        return (outputs for _, outputs in results)
