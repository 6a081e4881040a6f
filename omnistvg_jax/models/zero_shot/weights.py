"""The four linear models in `weights.json`, which `omnistvg refit` writes.

"shortlist" ranks a phrase's tracks before any is cropped, "choice" ranks the shortlist with the
features of its crops, and "presence" tells whether a track shows the named kind of object at all.
"detailed_choice" takes the place of "choice" in an engine that has a verifier.
"""

import functools
import pathlib
from collections.abc import Collection

import numpy as np
from scipy.special import softmax

from omnistvg_jax.core import storage

FORMAT_VERSION = 1
DETAILED = "detailed_choice"
TrackFeatures = dict[str, np.ndarray]  # Each has one value per track. A missing one counts as 0.
Table = dict[str, float]  # A weight per feature, and under "none" the logit of no track.


@functools.cache
def tables() -> dict[str, Table]:
    return storage.read_json(pathlib.Path(__file__).with_name("weights.json"))["weights"]


def logits(table: str, features: TrackFeatures, only: Collection[str] | None = None) -> np.ndarray:
    """Returns each track's weighted sum of all its features, or of those named in `only`."""
    weights, values = tables()[table], np.array(list(features.values()))
    return [weights[name] if only is None or name in only else 0.0 for name in features] @ values


def probabilities(table: str, features: TrackFeatures) -> np.ndarray:
    """Returns the softmax over the tracks and "none", without the entry for "none"."""
    return softmax([*logits(table, features), tables()[table]["none"]])[:-1]
