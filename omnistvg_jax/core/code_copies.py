"""The user's own source that a config's code rests on, and what tells an edit of it."""

import ast
import collections
import contextlib
import importlib.util
import inspect
import pathlib
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from omnistvg_jax.core import storage, user_code

_LIBRARIES = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


class Source(NamedTuple):
    content: bytes
    digest: str  # Comments, layout and statements that the named code does not use are no part.
    file: pathlib.Path | None


def copy_name(code: Mapping[str, str], slot: str) -> str:
    """Returns the name of the copy of that field's file."""
    files = {file for name in code.values() if (file := user_code.file_of(name))}
    own: Any = user_code.file_of(code[slot])
    return own.name if sum(file.name == own.name for file in files) == 1 else f"{slot}/{own.name}"


def read_source(code: Mapping[str, str], slot: str) -> Source:
    """Reads that field's file, without running it."""
    file: Any = user_code.file_of(code[slot])
    used = [name.rpartition(":")[2] for name in code.values() if user_code.file_of(name) == file]
    return _read(user_code.source(file), used, file)[0]


def collect_sources(code: Mapping[str, str]) -> dict[str, Source]:
    """Returns, by their copies' names, the named files and the user's modules that they import.

    The code must have been loaded.
    """
    places, found = collections.defaultdict(list), {}
    waiting: list[str] = []
    for slot, name in code.items():
        places[name.rpartition(":")[0]].append((slot, name.rpartition(":")[2]))
    for place, own in places.items():
        slot, used = own[0][0], [attribute for _, attribute in own]
        if file := user_code.file_of(code[slot]):
            found[copy_name(code, slot)], imports = _read(user_code.source(file), used, file)
        elif place == "__main__":
            found["__main__.py"], imports = _read(_main(used), used, None)
        else:
            imports = [place]
        waiting += imports
    while waiting:
        if file := _users_file(module := waiting.pop()):
            is_package = file.name == "__init__.py"
            if (name := module.replace(".", "/") + "/__init__" * is_package + ".py") not in found:
                package = module if is_package else module.rpartition(".")[0]
                found[name], imports = _read(file.read_bytes(), None, file, package)
                waiting += [*imports, module.rpartition(".")[0]]
    return found


def _main(used: Collection[str]) -> bytes:
    """A notebook has no file, but may know its definitions' source."""
    main, pieces = sys.modules["__main__"], []
    for owner in [main] if hasattr(main, "__file__") else [getattr(main, name) for name in used]:
        with contextlib.suppress(OSError, TypeError):
            pieces.append(inspect.getsource(owner))
    return "\n".join(pieces).encode()


def _users_file(module: str) -> pathlib.Path | None:
    top = module.partition(".")[0]
    if top in ("", "__main__", __name__.partition(".")[0]):
        return None
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        for name in dict.fromkeys([top, module]):  # Finding a submodule imports its package.
            spec: Any = importlib.util.find_spec(name)
            place = pathlib.Path(spec.origin or next(iter(spec.submodule_search_locations)))
            if _is_installed(place):
                return None
        return place if place.suffix == ".py" else None
    return None


def _is_installed(place: pathlib.Path) -> bool:
    """A package's own folder lies beside the `.dist-info` folders, wherever pip has put those."""
    beside = place.parents[place.name == "__init__.py"]
    return (
        any(map(place.is_relative_to, _LIBRARIES))
        or not {"site-packages", "dist-packages"}.isdisjoint(place.resolve().parts)
        or any(beside.glob("*.dist-info"))
    )


def _read(
    content: bytes, used: Collection[str] | None, file: pathlib.Path | None, package: str = ""
) -> tuple[Source, list[str]]:
    """Also returns what it may import. With `used`, only what those names need counts."""
    statements = ast.parse(content).body
    statements = statements if used is None else _needed(statements, set(used))
    imports = [name for statement in statements for name in _imports(statement, package)]
    try:
        digest = storage.digest(_plain(statements))
    except RecursionError:  # As a sum of hundreds of terms gives.
        digest = storage.digest(content.hex())
    return Source(content, digest, file), imports


def _needed(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    statements = [single for statement in statements for single in _one_name_each(statement)]
    kept: set[ast.stmt] = set()
    while new := [one for one in statements if one not in kept and _changes(one) & {*names, "*"}]:
        kept.update(new)
        names |= {node.id for one in new for node in ast.walk(one) if isinstance(node, ast.Name)}
    return [statement for statement in statements if statement in kept]


def _one_name_each(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [n], statement.level) for n in statement.names]
    return [statement]


def _changes(node: ast.AST) -> set[str]:
    """Returns the module's names that a statement binds, or whose objects it may change."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _root(node.value.func)
    if isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple):
        return _root(node)
    return set().union(*map(_changes, ast.iter_child_nodes(node)))


def _root(node: ast.AST) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _imports(statement: ast.stmt, package: str) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (name, *(f"{name}.{alias.name}" for alias in node.names))


def _plain(node: Any) -> Any:
    """Unlike `ast.dump`, it is the same in every version of Python, and has no docstrings."""
    if isinstance(node, list):
        is_text = [isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant) for x in node]
        return [_plain(x) for x, text in zip(node, is_text, strict=True) if not text]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _plain(x) for name, x in ast.iter_fields(node) if x is not None and x != []}
    return [type(node).__name__, fields]
