"""JSON files: strict reading, atomic writing and format versions."""

import collections
import json
import pathlib
from typing import Any

from omnistvg_jax.errors import UserError


def read_json(path: pathlib.Path) -> Any:
    """Parses a file, refusing a repeated key, of which `json` would silently keep the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            [(key, count)] = collections.Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path}: the key {key!r} appears {count} times; keep one.")
        return result

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from error


def write_atomically(path: pathlib.Path, content: bytes) -> None:
    """Writes a file so that an interruption leaves either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    partial.replace(path)


def write_json(path: pathlib.Path, value: Any, *, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(value, indent=indent) + "\n").encode())


def check_version(found: object, supported: int, where: object) -> None:
    if found != supported:
        raise UserError(
            f"{where} has format version {found!r}, but this omnistvg_jax reads version "
            f"{supported}. If a newer release wrote it, upgrade."
        )
