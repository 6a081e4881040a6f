"""Reads and writes local and `gs://` files: strict JSON, atomic writes and format versions."""

import codecs
import collections
import contextlib
import functools
import gzip
import hashlib
import json
import os
import pathlib
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from etils import epath

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context

Path: TypeAlias = pathlib.Path | epath.Path
_CHUNK_BYTES = 2**20
_SAMPLE_BYTES = 2**14


def to_path(text: str) -> Path:
    if text.startswith("gs://"):
        _check_bucket(text)
        return epath.Path(text)
    if "://" in text:
        raise UserError(f"{text} is neither a local path nor a gs:// one.")
    return pathlib.Path(text).expanduser()


@functools.cache
def _check_bucket(url: str) -> None:
    """Refuses a missing or forbidden bucket, which would otherwise look like an empty one."""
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


def cache_dir(name: str = "") -> pathlib.Path:
    """Returns a folder in the user's cache, for files that can be made again."""
    caches = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    return caches / "omnistvg_jax" / name


def exists(path: pathlib.Path) -> bool:
    """Like `Path.exists`, but returns False for a name that is too long, where that raises."""
    return os.path.exists(path)  # noqa: PTH110


def name_on_disk(folder: pathlib.Path, name: str) -> str:
    """Returns the Unicode form of `name` that exists. macOS stores "é" as two characters."""
    if name.isascii():
        return name
    forms = name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    return next((form for form in forms if exists(folder / form)), name)


def sha256(path: Path) -> str:
    """Hashes a file. `hashlib.file_digest` fails on the `GFile` that etils may open."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk)
    return hasher.hexdigest()


def fingerprint_files(
    paths: Iterable[pathlib.Path], *, dated: bool = True, named: bool = True
) -> str:
    """Returns a quick hash of each file's name, size, date and three samples of its bytes."""
    hasher = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            status = path.stat()
            header = path.name * named, status.st_size, status.st_mtime_ns * dated
            hasher.update(ascii(header).encode())
            for offset in (0, status.st_size // 2, max(status.st_size - _SAMPLE_BYTES, 0)):
                file.seek(offset)
                hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()[:16]


def move(source: Path, target: Path) -> None:
    if not is_remote(source):
        source.rename(target)
    elif source.is_dir():  # A bucket's folders are only prefixes of its objects' names.
        for entry in list(source.iterdir()):
            if entry != source:
                move(entry, target / entry.name)
        with contextlib.suppress(OSError):
            epath.Path(source).rmtree()
    else:
        epath.Path(source).copy(target)
        source.unlink()


def copy_tree(source: pathlib.Path, target: Path) -> None:
    for path in source.rglob("*"):
        if path.is_file():
            epath.Path(path).copy(target / path.relative_to(source).as_posix(), overwrite=True)


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[pathlib.Path]:
    """Yields a local path with the file's content, for a library that cannot read a bucket."""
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
    return "".join(read_text_chunks(path))


def read_text_chunks(path: Path | zipfile.Path) -> Iterator[str]:
    """Yields the text a megabyte at a time, after checking that the file is not too large."""
    is_gzip, limit = path.suffix.lower() == ".gz", limits.TEXT_FILE_BYTES
    try:
        with path.open("rb") as stored, error_context(str(path)):
            file = gzip.GzipFile(fileobj=stored) if is_gzip else stored
            if isinstance(path, zipfile.Path):
                size = path.root.getinfo(path.at).file_size
            else:  # Seeking in a gzip file decompresses it without keeping the data.
                file.seek(*((limit + 1,) if is_gzip else (0, os.SEEK_END)))
                size = file.tell()
                file.seek(0)
            limits.check(size, limit, "it holds at least {} bytes")
            yield from codecs.iterdecode(iter(lambda: file.read(_CHUNK_BYTES), b""), "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from error


def json_decoder(where: object) -> json.JSONDecoder:
    """Returns a decoder that refuses a repeated key, of which `json` would keep the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            [(key, count)] = collections.Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{where}: the key {key!r} appears {count} times; keep one.")
        return result

    return json.JSONDecoder(object_pairs_hook=unique)


def parse_json(text: str, where: object) -> Any:
    try:
        return json_decoder(where).decode(text)
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_object(path: Path, version: int | None = None) -> dict[str, Any]:
    """Reads a JSON object. With `version`, it checks and removes the key `format_version`."""
    if not isinstance(content := read_json(path), dict):
        raise UserError(f"{path} must hold a JSON object, not {content!r:.60}.")
    if version:
        check_version(content.pop("format_version", None), version, path)
    return content


def write_atomically(path: Path, content: bytes) -> None:
    """Writes one of the package's own files. `outputs.write` is for files that users ask for."""
    with atomic_path(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[pathlib.Path]:
    """Yields a temporary local path, which replaces `path` if the block ends without an error."""
    if is_remote(path):  # An upload is atomic already.
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := pathlib.Path(folder, "upload"))
            path.write_bytes(partial.read_bytes())
        return
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{digest(path.name)}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any, *, indent: int | None = 2) -> bytes:
    return (json.dumps(value, indent=indent) + "\n").encode()


def write_json(path: Path, value: Any, *, indent: int | None = 2) -> None:
    write_atomically(path, to_json(value, indent=indent))


def check_version(found: object, supported: object, where: object) -> None:
    if found != supported and found != str(supported):
        raise UserError(
            f"{where} has format version {found!r}, but this omnistvg_jax reads version "
            f"{supported}. If a newer release wrote it, upgrade."
        )
