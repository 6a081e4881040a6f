"""Typed records, read from a config or from stored JSON. A field's type states its rule."""

import contextlib
import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from omnistvg_jax.core.errors import UserError


@dataclasses.dataclass(frozen=True)
class Rule:
    holds: Callable[[Any], bool]
    expectation: str

    def apply(self, name: str, value: Any) -> None:
        with contextlib.suppress(TypeError):  # As when text is compared with a number.
            if self.holds(value):
                return
        raise UserError(f"{name} must be {self.expectation}, not {value!r}.")


def between(low: float, high: float = math.inf) -> Rule:
    expectation = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return Rule(lambda value: low <= value <= high and value != math.inf, expectation)


def one_of(*choices: object) -> Rule:
    return Rule(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


def sizes(fewest: int, most: int, largest: int = 4096) -> Rule:
    count = fewest if fewest == most else f"{fewest} to {most}"
    return Rule(
        lambda value: fewest <= len(value) <= most and all(1 <= v <= largest for v in value),
        f"{count} whole numbers from 1 to {largest}",
    )


Count = Annotated[int, between(1)]
Width = Annotated[int, between(1, 16384)]
Layers = Annotated[int, between(1, 256)]
Weight = Annotated[float, between(0)]
Fraction = Annotated[float, between(0, 1)]
Positive = Annotated[float, Rule(lambda value: 0 < value < math.inf, "above 0")]
BelowOne = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Every subclass is a frozen dataclass."""

    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def read(cls, fields: Mapping[str, Any], where: str = "config") -> Self:
        """Checks the values and converts none, since they name prepared data as they are."""
        if not hasattr(fields, "keys"):
            raise UserError(f"{where} must hold named fields, not {fields!r:.60}.")
        values, kinds = {}, _kinds(typing.cast(Any, cls))
        for field in dataclasses.fields(cls):
            kind, name = kinds[field.name], f"{where}.{field.name}"
            if field.name not in fields:
                if field.default is field.default_factory is dataclasses.MISSING:
                    raise UserError(f"{name} is missing.")
                continue
            values[field.name] = value = fields[field.name]
            if isinstance(kind, types.UnionType) and value is not None:  # As in `Loss | None`.
                kind = typing.get_args(kind)[0]
            if isinstance(kind, type) and issubclass(kind, Record):
                values[field.name] = kind.read(value, name)
            elif typing.get_origin(kind) is Literal:
                one_of(*typing.get_args(kind)).apply(name, value)
            elif typing.get_origin(kind) is Annotated:
                typing.get_args(kind)[1].apply(name, value)
        return cls(**values)

    @classmethod
    def names(cls) -> list[str]:
        """Returns the dotted names of the fields that it reads."""
        found = []
        for field in dataclasses.fields(cls):
            kind = _kinds(typing.cast(Any, cls))[field.name]
            kind = typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
            inner = kind.names() if isinstance(kind, type) and issubclass(kind, Record) else []
            found += [f"{field.name}.{name}" for name in inner] or [field.name]
        return found


@functools.cache
def _kinds(record: Any) -> dict[str, Any]:
    return typing.get_type_hints(record, include_extras=True)
