"""Imports a library that only some commands need."""

import importlib
from typing import Any

from omnistvg_jax.errors import UserError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {module}: run `pip install {module}`.") from error
