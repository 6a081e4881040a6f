"""The fitted table that turns evidence into chances. `omnistvg refit` writes it."""

import functools
import pathlib
from collections.abc import Collection

import numpy as np
from scipy.special import softmax

from omnistvg_jax.core import storage
from omnistvg_jax.models.zero_shot.evidence import Evidence

FORMAT_VERSION = 1
Table = dict[str, float]


@functools.cache
def tables() -> dict[str, Table]:
    """Of "shortlist", which comes before the crops; of "choice", after them; and of "presence"."""
    return storage.read_json(pathlib.Path(__file__).with_name("weights.json"))["weights"]


def worth(table: str, evidence: Evidence, names: Collection[str] | None = None) -> np.ndarray:
    """Returns each candidate's weighted sum, of all the evidence or of that with these `names`."""
    weights, values = tables()[table], np.array(list(evidence.values()))
    return [weights[name] * (names is None or name in names) for name in evidence] @ values


def chances(table: str, evidence: Evidence) -> np.ndarray:
    """What is left to 1 is the chance that no candidate is right."""
    return softmax([*worth(table, evidence), tables()[table]["none"]])[:-1]
