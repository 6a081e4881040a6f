"""Reads the values of a JSON record, and says what is wrong with one that cannot be used."""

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

_LARGEST = 1e15  # Products of two still fit in float32.
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextlib.contextmanager
def error_context(place: str) -> Iterator[None]:
    """Starts the message of a fault in the block with where it was found."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def number_table(rows: list[Any], columns: int, expectation: str) -> np.ndarray:
    try:
        values = np.asarray_chkfinite(rows, np.float64).reshape(len(rows), columns)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(expectation) from error
    if (largest := np.abs(values).max(initial=0)) > _LARGEST:
        raise UserError(f"{expectation} {largest:g} is too large.")
    return values


def field(record: Any, name: str, kind: type = object) -> Any:
    if not isinstance(record, dict):
        raise UserError(f"expected a JSON object, not {record!r:.60}.")
    if name not in record:
        slip = closest_name(name, record)
        raise UserError(f"{name!r} is missing" + (f"; is it {slip!r}?" if slip else "."))
    if not isinstance(record[name], kind):
        raise UserError(f"{name!r} must be a {kind.__name__}, not {record[name]!r:.60}.")
    return record[name]


def clean_text(value: str, name: str, mended: list[str]) -> str:
    """Mends half an emoji, which JSON can hold and no tokenizer takes."""
    if _SURROGATE.search(value):
        mended.append(f"a lone surrogate in {name!r} was replaced by U+FFFD")
    return _SURROGATE.sub("\ufffd", value)


def misspelled_fields(record: dict[str, Any], known: tuple[str, ...]) -> dict[str, str]:
    """Maps each of the known fields that the record lacks to one of nearly that name, if any."""
    meant = {_meant(name, known): name for name in record if name not in known}
    return {name: slip for name, slip in meant.items() if name and name not in record}


_meant = functools.lru_cache(1024)(closest_name)


def misspelling_warnings(record: dict[str, Any], known: tuple[str, ...]) -> list[str]:
    return [
        f"the field {slip!r} is not read; did you mean {name!r}"
        for name, slip in misspelled_fields(record, known).items()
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
