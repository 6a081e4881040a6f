"""This package's custom gradients, with a switch back to JAX's own to check them against."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

_OFF = contextvars.ContextVar("off", default=False)


class CustomVjp(jax.custom_vjp):
    def __call__(self, *arguments: Any) -> Any:  # type: ignore[override]
        return self.fun(*arguments) if _OFF.get() else super().__call__(*arguments)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """JAX differentiates whatever is traced within it by itself."""
    token = _OFF.set(True)
    try:
        yield
    finally:
        _OFF.reset(token)
