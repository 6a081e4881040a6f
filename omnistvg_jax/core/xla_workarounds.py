"""Switches off a compiler pass that is known to give wrong numbers."""

import importlib.metadata
import os

# These releases' YNNPACK fusions of a sum can be wrong on a CPU (jax#39103), gradients included.
_FAULTY = "0.10.", "0.11.0.", "0.11.1."
_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_SOUND = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def compiler_options(platform: str) -> dict[str, object]:
    """Returns the `compiler_options` of a program that runs a model there."""
    return {_OPTION: _SOUND} if platform == "cpu" and _is_faulty() else {}


def set_xla_flags() -> None:
    """Also covers a command's small programs. It must precede any use of a device."""
    if _is_faulty() and _OPTION not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --{_OPTION}=-reduce".strip()


def _is_faulty() -> bool:
    return f"{importlib.metadata.version('jaxlib')}.".startswith(_FAULTY)
