"""Files, local or in a bucket: strict JSON, atomic writing and format versions."""

import collections
import contextlib
import functools
import gzip
import hashlib
import json
import pathlib
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

from etils import epath

from omnistvg_jax import limits
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import within

Path: TypeAlias = pathlib.Path | epath.Path


def to_path(text: str) -> Path:
    if text.startswith("gs://"):
        _check_bucket(text)
        return epath.Path(text)
    if "://" in text:
        raise UserError(f"{text} is neither a local path nor a gs:// one.")
    return pathlib.Path(text).expanduser()


@functools.cache
def _check_bucket(url: str) -> None:
    """Elsewhere, a bucket that is missing or closed to the user would look like an empty one."""
    import fsspec  # Slow to import.
    from gcsfs.retry import HttpError

    # A cached listing would hide what other hosts, or Orbax's own client, have written since.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    bucket, _, prefix = url.removeprefix("gs://").partition("/")
    try:
        fsspec.filesystem("gcs").call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
    except FileNotFoundError as error:
        raise UserError(f"There is no bucket {bucket!r} for {url}. Create it first.") from error
    except (HttpError, OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {url}: {error}\nEach host needs access, through its service account or "
            "`gcloud auth application-default login`."
        ) from error


def is_remote(path: Path) -> bool:
    return str(path).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def copy_tree(source: pathlib.Path, target: Path) -> None:
    for path in source.rglob("*"):
        if path.is_file():
            epath.Path(path).copy(target / path.relative_to(source).as_posix(), overwrite=True)


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[pathlib.Path]:
    """Gives a file for a library that cannot read from a bucket."""
    if not is_remote(path):
        yield pathlib.Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        epath.Path(path).copy(copy := pathlib.Path(folder, path.name))
        yield copy


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def read_text(path: Path | zipfile.Path) -> str:
    """Reads UTF-8, from a gzipped file too."""
    try:
        content = bytearray()
        size = path.stat().st_size if isinstance(path, pathlib.Path) else 0
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            while chunk := source.read(2**20):
                content += chunk
                with within(str(path)):
                    limits.check(max(size, len(content)), limits.TEXT_FILE_BYTES, "it has {} bytes")
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from error


def parse_json(text: str, where: object, repeated: list[str] | None = None) -> Any:
    """Refuses a repeated key, or lists it in `repeated`. `json` would silently keep the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            counts = collections.Counter(key for key, _ in pairs)
            if repeated is None:
                [(key, count)] = counts.most_common(1)
                raise UserError(f"{where}: the key {key!r} appears {count} times; keep one.")
            repeated.extend(key for key, count in counts.items() if count > 1)
        return result

    try:
        return json.loads(text, object_pairs_hook=unique)
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that an interruption leaves either the old content or the new."""
    if is_remote(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    with replacing(pathlib.Path(path)) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a file to write, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(value, indent=indent) + "\n").encode())


def check_version(found: object, supported: object, where: object) -> None:
    if found != supported:
        raise UserError(
            f"{where} has format version {found!r}, but this omnistvg_jax reads version "
            f"{supported}. If a newer release wrote it, upgrade."
        )
