"""The config of `:open`, and the assets that it fits to its training split."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from omnistvg_jax.core import recipe
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.typed import Record
from omnistvg_jax.networks.losses.corrections import CorrectionLoss
from omnistvg_jax.networks.omnitube.corrector import CorrectorConfig


class OpenConfig(recipe.Recipe):
    data: recipe.CandidateDataConfig
    model: CorrectorConfig
    loss: CorrectionLoss

    def __post_init__(self) -> None:
        if self.model.width % (divisor := math.lcm(self.model.heads, 2)):
            raise UserError(f"config.model.width must be a multiple of {divisor}.")


class OpenAssets(Record):
    # The training split's mean of each kind of embedding, which also gives its width.
    means: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    # Whether it was trained with a verifier. Only then does the network correct the chance.
    verified: bool = False
    has_absent_sentences: bool = False  # Whether the training split had any.
