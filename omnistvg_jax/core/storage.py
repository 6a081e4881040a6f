"""Files, local or in a bucket: strict JSON, atomic writing and format versions."""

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
_CHUNK = 2**20
_SAMPLE = 2**14
_MOST_DEFLATED = 1032  # Bytes that one byte of gzip can stand for.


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


def cache_dir(name: str = "") -> pathlib.Path:
    """Returns a folder for what may be lost at no cost but time."""
    caches = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    return caches / "omnistvg_jax" / name


def exists(path: pathlib.Path) -> bool:
    """Unlike pathlib, it also says no to a name that is too long for the disk."""
    return os.path.exists(path)  # noqa: PTH110


def name_on_disk(folder: pathlib.Path, name: str) -> str:
    """Returns a file's name as the disk has it. macOS writes "é" as two characters."""
    if name.isascii():
        return name
    forms = name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    return next((form for form in forms if exists(folder / form)), name)


def sha256(path: Path) -> str:
    """`hashlib.file_digest` cannot read TensorFlow's files, which etils may give for a bucket."""
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            found.update(chunk)
    return found.hexdigest()


def fingerprint_files(
    paths: Iterable[pathlib.Path], *, dated: bool = True, named: bool = True
) -> str:
    """Tells files from others of their names, even of one size and date, by sampling them."""
    found = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            status = path.stat()
            about = path.name * named, status.st_size, status.st_mtime_ns * dated
            found.update(ascii(about).encode())
            for offset in (0, status.st_size // 2, max(status.st_size - _SAMPLE, 0)):
                file.seek(offset)
                found.update(file.read(_SAMPLE))
    return found.hexdigest()[:16]


def move(source: Path, target: Path) -> None:
    if not is_remote(source):
        source.rename(target)
    elif source.is_dir():  # A bucket's folders are only the starts of its objects' names.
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
    return "".join(read_text_chunks(path))


def read_text_chunks(path: Path | zipfile.Path) -> Iterator[str]:
    """Yields what `read_text` returns, a megabyte at a time."""
    try:
        with error_context(str(path)):
            _check_size(path)
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            yield from codecs.iterdecode(iter(lambda: source.read(_CHUNK), b""), "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from error


def _check_size(path: Path | zipfile.Path) -> None:
    """Refuses a file that is too large without holding any of it."""
    most = limits.TEXT_FILE_BYTES
    if isinstance(path, zipfile.Path):
        limits.check(path.root.getinfo(path.at).file_size, most, "it unpacks to {} bytes")
        return
    with path.open("rb") as file:
        file.seek(0, os.SEEK_END)  # TensorFlow's files return nothing from it.
        limits.check(size := file.tell(), most, "it has {} bytes")
        if path.suffix.lower() == ".gz" and size * _MOST_DEFLATED > most:
            file.seek(max(size - 4, 0))
            if (stated := int.from_bytes(file.read(), "little")) <= size * _MOST_DEFLATED:
                limits.check(stated, most, "it is cut off, or unpacks to {} bytes")
            file.seek(0)  # That figure is modulo 4 GiB, and of the last member only.
            unpacked = gzip.GzipFile(fileobj=file)
            while unpacked.read(_CHUNK):
                limits.check(unpacked.tell(), most, "it unpacks to at least {} bytes")


def json_decoder(where: object, repeated: list[str] | None = None) -> json.JSONDecoder:
    """It refuses a repeated key, or lists it in `repeated`. `json` would silently keep the last."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            counts = collections.Counter(key for key, _ in pairs)
            if repeated is None:
                [(key, count)] = counts.most_common(1)
                raise UserError(f"{where}: the key {key!r} appears {count} times; keep one.")
            repeated.extend(key for key, count in counts.items() if count > 1)
        return result

    return json.JSONDecoder(object_pairs_hook=unique)


def parse_json(text: str, where: object, repeated: list[str] | None = None) -> Any:
    try:
        return json_decoder(where, repeated).decode(text)
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_object(path: Path, version: int | None = None) -> dict[str, Any]:
    """Reads a JSON object, less its `format_version` if that has to be `version`."""
    if not isinstance(content := read_json(path), dict):
        raise UserError(f"{path} must hold a JSON object, not {content!r:.60}.")
    if version:
        check_version(content.pop("format_version", None), version, path)
    return content


def write_atomically(path: Path, content: bytes) -> None:
    """Writes one of this package's own files; `outputs` writes those that users ask for.

    An interruption leaves either the old content or the new.
    """
    if is_remote(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    with atomic_path(pathlib.Path(path)) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def atomic_path(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a file to write, which takes the place of `path` once it is whole."""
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
