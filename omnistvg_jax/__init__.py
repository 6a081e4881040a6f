"""Video grounding in JAX and Flax.

The public interface is the names below, the `omnistvg` command, the config fields and the files
that the docs describe. Every submodule is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnistvg_jax.inference.grounder import Grounder
    from omnistvg_jax.inference.library import Hit, Library
    from omnistvg_jax.inference.result import Occurrence, Result, Span, TrackedObject
    from omnistvg_jax.language.phrases import Phrase, find_phrases

__version__ = "0.1.0"
__all__ = [
    "Grounder",
    "Hit",
    "Library",
    "Occurrence",
    "Phrase",
    "Result",
    "Span",
    "TrackedObject",
    "__version__",
    "find_phrases",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `omnistvg --help` need not wait for JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "inference.grounder" if name == "Grounder" else "inference.result"
    module = "language.phrases" if name in ("Phrase", "find_phrases") else module
    module = "inference.library" if name in ("Hit", "Library") else module
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
