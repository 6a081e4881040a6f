"""Works around two faults of older versions of XLA on a CPU.

Its YNNPACK fusion of reductions gives wrong sums (jax#39103). It also drops optimisation barriers
before it fuses, which makes `ops.fusion.computed_once` do nothing.
"""

import importlib.metadata
import os

_JAXLIB = f"{importlib.metadata.version('jaxlib')}."
_IS_AFFECTED = _JAXLIB.startswith(("0.10.", "0.11.0.", "0.11.1."))
_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_SAFE_FUSIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def compiler_options(platform: str) -> dict[str, object]:
    """Returns the `compiler_options` with which to `jax.jit` a model for that platform."""
    if platform != "cpu" or not _IS_AFFECTED:
        return {}
    return {_OPTION: _SAFE_FUSIONS, "xla_disable_hlo_passes": "cse_barrier_expander"}


def set_xla_flags() -> None:
    """Applies the first workaround to the whole process. Call it before any device is used."""
    if _IS_AFFECTED:
        set_default_flag(_OPTION, "-reduce")


def set_default_flag(option: str, value: str) -> None:
    """Adds an option to `XLA_FLAGS`, unless the user has given it."""
    if option not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --{option}={value}".strip()
