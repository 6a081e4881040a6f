"""Configs: loading by path or name, overrides from the command line, and the saved copy."""

import ast
import contextlib
import copy
import importlib
import json
import pathlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict, FieldReference

from omnistvg_jax import configs
from omnistvg_jax.core import errors, migrations, outputs, storage, typed, user_code, user_modules
from omnistvg_jax.core.errors import UserError

# Version 1 lacks the fields that `migrations` adds, and version 2 has no "auto".
FORMAT_VERSION = 3
# The fields that the trainer chooses if they are "auto", and their values until it has chosen.
AUTO_DEFAULTS = {"train.accumulate": 1, "model.remat": False, "parallel.fsdp": 1}
# All the fields that may be "auto", each with a value of its other type.
_MAY_BE_AUTO = {**AUTO_DEFAULTS, "data.position_base": 0, "inference.keep_threshold": 0.5}


def auto() -> FieldReference:
    """Returns "auto" as a field to which a config file may also assign a number or a bool."""
    return FieldReference("auto", field_type=object)


def auto_fields(config: ConfigDict) -> set[str]:
    """Returns the names of the fields that are left to the trainer."""
    fields = flatten(config)
    return {name for name in AUTO_DEFAULTS if fields.get(name) == "auto"}


def concrete(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields as a model reads them, so that no network ever sees "auto"."""
    fields = config.to_dict()
    for name in auto_fields(config):
        group, field = name.split(".")
        fields[group][field] = AUTO_DEFAULTS[name]
    return fields


def load(reference: str) -> ConfigDict:
    """Loads `path/to/config.py[:variant]`, or `name[:variant]` from the shipped configs."""
    location, _, variant = reference.partition(":")
    file = None
    if location.endswith(".py"):
        if not pathlib.Path(location).is_file():
            raise UserError(f"There is no config file {location}. Try --config=omnitube:demo.")
        names = vars(user_modules.run_file(file := pathlib.Path(location).resolve()))
    else:
        shipped = [module.name for module in pkgutil.iter_modules(configs.__path__)]
        if location not in shipped:
            raise errors.unknown_name_error("config", location, shipped)
        names = vars(importlib.import_module(f"{configs.__name__}.{location}"))
    if "get_config" not in names:
        raise UserError(f"{location} must define get_config(), which returns a ConfigDict.")
    config = names["get_config"](variant) if variant else names["get_config"]()
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {location} must return a ConfigDict, not {config!r:.60}.")
    return finalize(config, file)


def load_config(name: str, overrides: Mapping[str, object] | None = None) -> ConfigDict:
    """Returns a config as `--config` names it, with fields such as {"train.steps": 10} set."""
    config = override(load(name), {field: str(value) for field, value in (overrides or {}).items()})
    with config.unlocked():
        for name in ("code", "options"):
            config[name] = ConfigDict(config.get(name, {}), type_safe=False)
    for group in (config.code, config.options):
        group.unlock()  # A caller may fill further slots.
    return config


def finalize(given: ConfigDict, file: pathlib.Path | None = None) -> ConfigDict:
    """Returns a locked copy that can be stored, in which classes and functions are named."""
    config = copy.deepcopy(given).unlock()
    if ":" in (builder := str(config.get("data", {}).get("builder"))):
        config.code, config.data.builder = {**config.get("code", {}), "builder": builder}, ""
    if "code" in config:
        config.code = {
            slot: user_code.qualified_name(slot, code, file) for slot, code in config.code.items()
        }
    for name, value in flatten(config).items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise UserError(
                f"config.{name} cannot be stored: {error}. Code goes in config.code."
            ) from error
    return config.lock()


def choose_variant(variants: Mapping[str, Callable[[], ConfigDict]], name: str) -> ConfigDict:
    if name not in variants:
        raise errors.unknown_name_error("variant", name, variants)
    return variants[name]()


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns every field by its dotted name."""
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def override(config: ConfigDict, overrides: Mapping[str, str]) -> ConfigDict:
    """Sets fields from text, in place. A field keeps the type of its present value."""
    fields = flatten(config)
    for name, text in overrides.items():
        if name == "data.builder" and ":" in text:  # All code is named in one place, to be trusted.
            name = "code.builder"
        elif name == "data.builder" and "builder" in config.get("code", {}):
            del config.code.builder
        if name.startswith("code."):
            with config.unlocked():
                slot, code = name.removeprefix("code."), dict(config.get("code", {}))
                config.code = code | {slot: user_code.qualified_name(slot, text)}
            continue
        if name not in fields:
            if name.startswith("options.") and not config.get("options"):
                raise UserError(f"Set config.{name} in a config file; a flag can then change it.")
            raise errors.unknown_name_error("config field", name, fields)
        if name in _MAY_BE_AUTO and text.strip().lower() == "auto":
            value = "auto"
        else:
            value = _parse(name, text, _MAY_BE_AUTO.get(name, fields[name]))
        with config.ignore_type():
            config.update_from_flattened_dict({name: value})
    return config


def _parse(name: str, text: str, current: Any) -> Any:
    if isinstance(current, str):
        return text
    value: Any = text.strip()
    with contextlib.suppress(ValueError, SyntaxError):
        value = ast.literal_eval(value)
        if isinstance(current, tuple) and not isinstance(value, list | tuple):
            value = (value,)
    kind: Any = type(current)
    if isinstance(current, tuple):
        if isinstance(value, str):
            example = current or ("text/*",)
            raise UserError(f'--config.{name} must be a tuple such as "{example}", not {text!r}.')
        kind = tuple[type(current[0]) if current else Any, ...]  # type: ignore[misc]
    return typed.validate(f"--config.{name}", value, kind)


def save(config: ConfigDict, path: storage.Path) -> None:
    outputs.write(path, storage.to_json({"format_version": FORMAT_VERSION, **config.to_dict()}))


def read(path: storage.Path) -> ConfigDict:
    fields = traverse_util.flatten_dict(storage.read_object(path))
    if (version := fields.pop(("format_version",), None)) not in (1, 2):
        storage.check_version(version, FORMAT_VERSION, path)
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    return migrations.upgrade_config(
        ConfigDict(traverse_util.unflatten_dict(fields)), version
    ).lock()
