"""Reads the config.json of a Hugging Face model.

transformers' classes for these files import PyTorch wherever it is installed, which takes seconds.
"""

import json
import pathlib
import types
from typing import Any

from omnistvg_jax.core import hub_files
from omnistvg_jax.core.errors import UserError

_BASE = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_HIERA = {
    "embed_dim_per_stage": [96, 192, 384, 768],
    "blocks_per_stage": [1, 2, 7, 2],
    "num_attention_heads_per_stage": [1, 2, 4, 8],
    "window_size_per_stage": [8, 4, 14, 7],
    "global_attention_blocks": [5, 7, 9],
    "window_positional_embedding_background_size": [7, 7],
}
# A file omits the fields that have transformers' defaults. These are the ones that are read here.
DEFAULTS: dict[str, dict[str, Any]] = {
    "clip": {
        "projection_dim": 512,
        "text_config": _CLIP_TEXT | {"vocab_size": 49408, "max_position_embeddings": 77},
        "vision_config": _CLIP | {"image_size": 224, "patch_size": 32},
    },
    "owlvit": {
        "projection_dim": 512,
        "text_config": _CLIP_TEXT | {"vocab_size": 49408, "max_position_embeddings": 16},
        "vision_config": _CLIP | {"image_size": 768, "patch_size": 32},
    },
    "siglip": {
        "text_config": _SIGLIP | {"vocab_size": 32000, "max_position_embeddings": 64},
        "vision_config": _SIGLIP | {"image_size": 224, "patch_size": 16},
    },
    "smolvlm": {
        "scale_factor": 2,
        "image_token_id": 128257,
        "text_config": {"num_attention_heads": 32, "rms_norm_eps": 1e-6},
        "vision_config": _SIGLIP
        | {"hidden_size": 1152, "num_attention_heads": 16, "image_size": 224, "patch_size": 32},
    },
    "roberta": _BASE | {"vocab_size": 50265},
    "sam2_video": {
        "enable_occlusion_spatial_embedding": True,
        "vision_config": {"backbone_config": _HIERA},
    },
}


def read(source: str, *model_types: str) -> Any:
    """Returns the fields as attributes. The model must be of one of those types."""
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
    return _with_defaults(fields, DEFAULTS.get(model_type, {}), source)


def _with_defaults(fields: dict[str, Any], defaults: dict[str, Any], source: str) -> Any:
    filled = dict(fields)
    for name, default in defaults.items():
        # Early CLIP files also have a `text_config_dict`, which takes precedence.
        given = (fields.get(f"{name}_dict"), fields.get(name), default)
        value = next(value for value in given if value is not None)
        if type(value) is not type(default):
            raise UserError(
                f"Cannot read the config of {source!r}: {name} must be a value like {default!r}, "
                f"not {value!r}."
            )
        filled[name] = _with_defaults(value, default, source) if isinstance(value, dict) else value
    return types.SimpleNamespace(**filled)
