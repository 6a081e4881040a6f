"""Reads and validates the fields of a JSON record, with errors that name the field."""

import contextlib
import functools
import math
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError, closest_name

_MAX_MAGNITUDE = 1e15  # The product of two such values still fits in float32.
_SURROGATE = re.compile("[\ud800-\udfff]")
_closest_name = functools.lru_cache(1024)(closest_name)  # A file repeats its field names.


@contextlib.contextmanager
def error_context(location: str) -> Iterator[None]:
    """Prefixes the message of any `UserError` in the block with `location`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}") from error


def number_table(rows: list[Any], columns: int, expectation: str) -> np.ndarray:
    """Returns [N, columns] finite numbers, or raises with `expectation` as the message."""
    try:
        values = np.asarray_chkfinite(rows, np.float64).reshape(len(rows), columns)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(expectation) from error
    if (largest := np.abs(values).max(initial=0)) > _MAX_MAGNITUDE:
        raise UserError(f"{expectation} {largest:g} is too large.")
    return values


def field(record: Any, name: str, kind: type = object) -> Any:
    if not isinstance(record, dict):
        raise UserError(f"expected a JSON object, not {record!r:.60}.")
    if name not in record:
        typo = closest_name(name, record)
        raise UserError(f"{name!r} is missing" + (f"; is it {typo!r}?" if typo else "."))
    if not isinstance(record[name], kind):
        raise UserError(f"{name!r} must be a {kind.__name__}, not {record[name]!r:.60}.")
    return record[name]


def clean_text(value: str, name: str, warnings: list[str]) -> str:
    """Replaces lone surrogates, which tokenizers refuse, and notes that in `warnings`."""
    if _SURROGATE.search(value):
        warnings.append(f"a lone surrogate in {name!r} was replaced by U+FFFD")
    return _SURROGATE.sub("\ufffd", value)


def misspelling_warnings(record: dict[str, Any], known: tuple[str, ...]) -> list[str]:
    """Returns a warning for each unknown field that looks like a missing known one."""
    return [
        f"the field {name!r} is not read; did you mean {closest!r}"
        for name in record
        if name not in known and (closest := _closest_name(name, known)) and closest not in record
    ]


def leaves_folder(name: str) -> bool:
    path = pathlib.PurePath(name)
    return path.is_absolute() or ".." in path.parts


def number(value: Any, name: str, minimum: float = 0) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise UserError(f"{name!r} must be a number, not {value!r:.60}.")
    if result < minimum:
        raise UserError(f"{name!r} must be at least {minimum}, not {value!r}.")
    return result


def whole_number(value: Any, name: str, minimum: int = 0) -> int:
    result = number(value, name, minimum)
    if not result.is_integer() or result > limits.FRAMES:
        raise UserError(f"{name!r} must be a whole number up to {limits.FRAMES:,}, not {value!r}.")
    return int(result)
