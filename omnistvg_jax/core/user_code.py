"""The user's classes and functions that `config.code` names (`FILE.py:Name` or `module:Name`)."""

import functools
import importlib
import importlib.util
import inspect
import pathlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import Recipe


def run_file(path: pathlib.Path) -> ModuleType:
    """Imports the file anew, under its path, so that its classes can be named as `FILE.py:Name`."""
    path = path.resolve()
    spec: Any = importlib.util.spec_from_file_location(str(path), path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        vars(module)["__source__"] = content = path.read_bytes()
        exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def source(file: pathlib.Path) -> bytes:
    """Returns the source that was imported, even if the file has been edited since."""
    return getattr(sys.modules.get(str(file.resolve())), "__source__", None) or file.read_bytes()


def forget_edited(code: Mapping[str, str]) -> None:
    """Makes `load` import again the files that have been edited since it imported them."""
    for file in filter(None, map(file_of, code.values())):
        if file.is_file() and source(file) != file.read_bytes():
            del sys.modules[str(file.resolve())]


def qualified_name(slot: str, code: Any) -> str:
    """Takes a class, a function or a name, and returns a name that is valid from any directory."""
    if not isinstance(code, str):
        if not getattr(code, "__qualname__", "").isidentifier():
            raise UserError(
                f"config.code.{slot} must be a class or function at the top level of a file, or "
                f"its name, not {code!r:.80}. Its arguments go in config.options.{slot}."
            )
        return f"{code.__module__}:{code.__qualname__}"
    return resolve_against(pathlib.Path(), code)


def file_of(name: str) -> pathlib.Path | None:
    place = name.rpartition(":")[0]
    return pathlib.Path(place).expanduser() if place.endswith(".py") else None


def resolve_against(folder: pathlib.Path, name: str) -> str:
    """Makes the file in a name absolute, taking a relative one to be in `folder`."""
    file = file_of(name)
    return f"{(folder / file).resolve()}:{name.rpartition(':')[2]}" if file else name


def without_folder(name: str) -> str:
    return f"{file.name}:{name.rpartition(':')[2]}" if (file := file_of(name)) else name


def bind(config: Recipe, slot: str) -> Callable[..., Any] | None:
    """Returns what `config.code` names for the slot, with `config.options` as its arguments."""
    if not (name := config.code.get(slot)):
        return None
    code, options = load(slot, name), config.options.get(slot, {})
    try:
        inspect.signature(code).bind_partial(**options)
    except TypeError as error:
        raise UserError(f"{name} cannot take config.options.{slot}: {error}.") from error
    return functools.partial(code, **options)


def load(slot: str, name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    advice = f"Say where it is with --config.code.{slot}=FILE.py:Name."
    if not (place and attribute) or (place.startswith(".") and not file_of(name)):
        raise UserError(f"config.code.{slot} is {name!r}, which names no code. {advice}")
    if file := file_of(name):
        if not file.is_file():
            raise UserError(f"There is no file {file}, which has {attribute}. {advice}")
        module = sys.modules.get(str(file.resolve())) or run_file(file)
    else:
        try:
            module = importlib.import_module(place)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import {place}: {error}. Install it. {advice}") from error
    if not hasattr(module, attribute):
        raise UserError(f"{place} has no {attribute}. {advice}")
    return getattr(module, attribute)
