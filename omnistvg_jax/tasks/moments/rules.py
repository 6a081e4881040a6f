"""What an RGTR config must satisfy, and what must not change once a model is trained."""

import math
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import validation
from omnistvg_jax.errors import UserError
from omnistvg_jax.metrics.moments import HEADLINE
from omnistvg_jax.tasks import regions
from omnistvg_jax.validation import BELOW_ONE, between, one_of, sizes

_RULES = {
    **regions.RULES,
    "data.generated_videos": between(0, 100_000),
    "data.clip_seconds": between(0.01, 3600),
    "data.max_frames": between(1, 4096),
    "data.video_widths": sizes(1, 8, 65536),
    "data.resplit": one_of("", "len", "mom", "cd"),
    "*[._]width": between(1, 16384),
    "model.*layers": between(1, 256),
    "model.heads": between(1),
    "model.feedforward": between(1),
    "model.*dropout": BELOW_ONE,
    "loss.*_weight": between(0),
    "loss.*_form": one_of("tr_detr", "paper"),
    "train.best_by": one_of(*HEADLINE),
    "inference.nms": between(0, 1),
}


def check(config: ConfigDict) -> None:
    validation.check(config, _RULES)
    if len(config.data.video_features) != len(config.data.video_widths):
        raise UserError("config.data.video_widths needs one number for each of video_features.")
    if config.model.width % (divisor := math.lcm(config.model.heads, 4)):
        raise UserError(
            f"config.model.width must be a multiple of {divisor}, not {config.model.width}."
        )


def check_same_features(trained: dict[str, Any], given: dict[str, Any]) -> None:
    """Compares two descriptions of features, in what both of them know."""
    for name, value in trained.items():
        if value and given.get(name) and given[name] != value:
            raise UserError(
                f"The model was trained on features with {name} {value!r}, not {given[name]!r}. "
                "Make them in the same way, or train again."
            )
