"""Builds this package's modules from the config and the weights of a Hugging Face model."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from omnistvg_jax.core import hub_files, optional, storage, xla_workarounds
from omnistvg_jax.core.arrays import matches
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.networks.backbones import clip
from omnistvg_jax.pretrained import convert
from omnistvg_jax.pretrained.layouts import Layout


def canonical_name(source: str) -> str:
    """Returns a hub name as it is, and a folder by a path that holds from any directory."""
    path = pathlib.Path(source).expanduser()
    return str(path.resolve()) if source and path.is_dir() else source


def identity(source: str, *, dated: bool = True) -> str:
    """Changes with the model's weights and, if `dated`, when they are downloaded again."""
    return storage.fingerprint_files([files.locate(source)], dated=dated)


def read_config(source: str, *kinds: str) -> Any:
    transformers = optional.require("transformers", "A pretrained encoder")
    try:
        place = hub_files.folder(source, "config.json")
        # `AutoConfig.from_pretrained` would warn of defaults that the model does not use.
        fields, _ = transformers.PretrainedConfig.get_config_dict(place)
        if not (kind := fields.get("model_type")):
            raise ValueError("it has no config.json that names a model_type.")
        config = transformers.AutoConfig.for_model(**fields) if kind in kinds else None
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {source!r} as a Hugging Face name or folder: {str(error).splitlines()[0]}"
        ) from error
    if config is None:
        raise UserError(f"{source} is a {kind} model, not {' or '.join(kinds)}.")
    return config


def text_tower(config: Any) -> clip.TextTower:
    text = config.text_config
    spec = _tower(text, text.max_position_embeddings)
    return clip.TextTower(spec, text.vocab_size, causal=config.model_type != "siglip")


def vision_tower(config: Any, *, fast: bool = False) -> clip.VisionTower:
    """A `fast` one takes the least precision that pays on this device."""
    vision, class_token = config.vision_config, config.model_type != "siglip"
    positions = class_token + (vision.image_size // vision.patch_size) ** 2
    lowered = (
        {"dtype": precision.resolve_dtype("auto"), "halved": precision.use_cpu_bfloat16()}
        if fast
        else {}
    )
    return clip.VisionTower(_tower(vision, positions, **lowered), vision.patch_size, class_token)


def _tower(config: Any, positions: int, **options: Any) -> clip.TowerSpec:
    if config.hidden_act not in clip.ACTIVATIONS:
        raise UserError(f"Towers with the activation {config.hidden_act!r} are not supported.")
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    block = BlockSpec(*sizes, activation=clip.ACTIVATIONS[config.hidden_act], **options)
    return clip.TowerSpec(block, config.num_hidden_layers, positions, config.layer_norm_eps)


def load(
    module: nn.Module, source: str, layout: Layout, *inputs: Any, part: str = ""
) -> Callable[..., Any]:
    """Returns the compiled module with its weights. `part` is its path in the layout."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
    expected = traverse_util.flatten_dict({part: shapes} if part else shapes, sep="/")
    found = convert.convert(files.read(files.locate(source)), layout, expected, source).params
    if (tower := getattr(module, "vision", None)) and tower.spec.block.bfloat16_matmuls:
        # Rounded once, not at each call.
        halved = (name for name in found if matches(name, ["*vision/layer_*/kernel"]))
        found = found | {name: found[name].astype(jnp.bfloat16) for name in halved}
    params = traverse_util.unflatten_dict(found, sep="/")
    variables = jax.device_put({"params": params[part] if part else params})
    options = xla_workarounds.compiler_options(jax.default_backend())
    return functools.partial(jax.jit(module.apply, compiler_options=options), variables)
