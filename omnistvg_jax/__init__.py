"""Video grounding in JAX and Flax.

The public interface is the names below, those in `omnistvg_jax.parts`, the `omnistvg` command, the
config fields and the files that the docs describe. Every other submodule is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnistvg_jax.core.errors import UserError
    from omnistvg_jax.inference.grounder import Grounder
    from omnistvg_jax.inference.labelling import Tracker
    from omnistvg_jax.inference.library import Hit, Library
    from omnistvg_jax.inference.result import Count, Occurrence, Result, Span, TrackedObject
    from omnistvg_jax.language.phrases import Phrase, find_phrases
    from omnistvg_jax.models.masks.prompts import Prompt
    from omnistvg_jax.pipelines.checks.scoring import score
    from omnistvg_jax.reviewing.api import review
    from omnistvg_jax.reviewing.results import Event, Review, ReviewedVideo
    from omnistvg_jax.settings import load_config
    from omnistvg_jax.training.api import batches, evaluate, train
    from omnistvg_jax.training.inspection import ForwardPass, Inspector

__version__ = "0.2.0"
__all__ = [
    "Count",
    "Event",
    "ForwardPass",
    "Grounder",
    "Hit",
    "Inspector",
    "Library",
    "Occurrence",
    "Phrase",
    "Prompt",
    "Result",
    "Review",
    "ReviewedVideo",
    "Span",
    "TrackedObject",
    "Tracker",
    "UserError",
    "__version__",
    "batches",
    "evaluate",
    "find_phrases",
    "load_config",
    "review",
    "score",
    "train",
]
_HOMES = {
    "core.errors": ("UserError",),
    "inference.grounder": ("Grounder",),
    "inference.labelling": ("Tracker",),
    "inference.library": ("Hit", "Library"),
    "inference.result": ("Count", "Occurrence", "Result", "Span", "TrackedObject"),
    "language.phrases": ("Phrase", "find_phrases"),
    "models.masks.prompts": ("Prompt",),
    "pipelines.checks.scoring": ("score",),
    "reviewing.api": ("review",),
    "reviewing.results": ("Event", "Review", "ReviewedVideo"),
    "settings": ("load_config",),
    "training.api": ("batches", "evaluate", "train"),
    "training.inspection": ("ForwardPass", "Inspector"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `omnistvg --help` and `score` need not wait for JAX."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
