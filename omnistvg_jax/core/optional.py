"""Imports a library that only some commands need."""

import importlib
from typing import Any

from omnistvg_jax.core.errors import UserError


def require(module: str, purpose: str, install: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"run `pip install {install or module}`"
        raise UserError(f"{purpose} needs {module}: {advice}.") from error
