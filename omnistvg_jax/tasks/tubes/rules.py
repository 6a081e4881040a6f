"""What an OmniTube config must satisfy."""

import math

from ml_collections import ConfigDict

from omnistvg_jax import validation
from omnistvg_jax.errors import UserError
from omnistvg_jax.metrics.tubes import METRICS
from omnistvg_jax.tasks import regions
from omnistvg_jax.validation import BELOW_ONE, POSITIVE, between, one_of, sizes

_RULES = {
    **regions.RULES,
    "defaults_version": one_of(1, 2),
    "model.temporal_decoder": one_of("boundaries", "regions"),
    "data.generated_videos": between(0, 100_000),
    "data.fps": POSITIVE,
    "data.max_frames": between(2, 4096),
    "data.canvas": sizes(2, 2),
    "data.position_base": one_of(0, 1),
    "augment.*": between(0, 1),
    "augment.min_crop": POSITIVE,
    "model.*width": between(1, 16384),
    "model.*layers": between(1, 256),
    "model.*depths": sizes(1, 4, 256),
    "model.heads": between(1),
    "model.text.heads": between(1),
    "model.text.vocabulary": between(1),
    "model.motion.heads": sizes(1, 4),
    "model.motion.window": sizes(3, 3, 32),
    "model.motion.patch": between(1, 256),
    "model.feedforward": between(1),
    "model.max_words": between(1, 512),
    "model.*dropout": BELOW_ONE,
    "model.num_queries": between(1, 1000),
    "model.top_m": between(1),
    "model.anchors": one_of("learned", "text"),
    "model.word_head": one_of("match", "query"),
    "model.classes": one_of("position", "category"),
    "loss.*_weight": between(0),
    "loss.*_cost": between(0),
    "loss.smooth_l1_beta": between(0),
    "loss.boundary_sigma": POSITIVE,
    "loss.class_loss": one_of("sigmoid", "softmax"),
    "loss.boundary_kl": one_of("forward", "reverse"),
    "loss.matching": one_of("frame", "tube"),
    "train.best_by": one_of(*METRICS),
    "inference.keep_threshold": between(0, 1),
    "inference.max_tubes": between(0),
    "inference.inside_weight": between(0),
}


def check(config: ConfigDict) -> None:
    validation.check(config, _RULES)
    model = config.model
    if len(model.motion.heads) != len(model.motion.depths):
        raise UserError("config.model.motion.heads needs one number for each of motion.depths.")
    multiples = [
        ("width", math.lcm(model.heads, 4)),  # Sine codes split the width in four.
        ("text.width", model.text.heads),
        *(("motion.width", n // math.gcd(n, 1 << i)) for i, n in enumerate(model.motion.heads)),
    ]
    for name, divisor in multiples:
        if model[name] % divisor:
            raise UserError(
                f"config.model.{name} must be a multiple of {divisor} to be split among its "
                f"heads, not {model[name]}."
            )
    stride = 2 << len(model.appearance.depths)
    cells = math.prod(-(-side // stride) for side in config.data.canvas)
    if model.anchors == "text" and cells < model.num_queries:
        raise UserError(
            f"A canvas of {config.data.canvas} has {cells} cells, too few for the text anchors of "
            f"{model.num_queries} queries. Raise data.canvas or lower model.num_queries."
        )
