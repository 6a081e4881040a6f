"""Downloads that appear whole or not at all, and go on after a kill.

`huggingface_hub` makes the requests, so its proxies, retries and offline switch apply. Its own
downloader starts a file again after a kill, and a data set's archive may take hours.
"""

import concurrent.futures
import dataclasses
import hashlib
import pathlib
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import filelock
from huggingface_hub import utils

from omnistvg_jax.core import progress
from omnistvg_jax.core.errors import UserError, first_line

_AT_ONCE = 8
_RANGE = 2**30  # Hugging Face's servers refuse a request for more than 50 GB.
_TRIES = 3  # In a row that bring no byte.
_SECONDS = 60


class DownloadError(UserError):
    """A source cannot be reached, refuses, or sends something else. Callers add the remedy."""


@dataclasses.dataclass(frozen=True)
class Download:
    url: str
    target: pathlib.Path
    size: int
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    sha256: str = ""

    @property
    def partial(self) -> pathlib.Path:
        """Its name keeps it from being continued with another version of the file."""
        return self.target.with_name(f".{self.target.name}.{self.sha256[:8]}{self.size}.partial")

    def bytes_on_disk(self) -> int:
        return next(
            (path.stat().st_size for path in (self.target, self.partial) if path.exists()), 0
        )


def remote_size(url: str, headers: Mapping[str, str] | None = None) -> int:
    """Asks for the first byte, which also shows whether the source lets us in."""
    try:
        with _request(url, headers or {}, 0, 1) as response:
            response.raise_for_status()
            told = response.headers
            return int(told.get("content-range", "").rpartition("/")[2] or told["content-length"])
    except Exception as error:  # The HTTP client's kinds differ between the hub's versions.
        raise DownloadError(f"Cannot download {url}: {first_line(error)}.") from error


def check_free_space(folder: pathlib.Path, needed: int, purpose: str, remedy: str) -> None:
    disk = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if needed > (free := shutil.disk_usage(disk).free):
        raise UserError(
            f"{purpose} needs {format_size(needed)} in {folder}, where {format_size(free)} are free. {remedy}"
        )


def format_size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def download_all(downloads: Sequence[Download], label: str) -> None:
    sizes = {
        "total": sum(d.size for d in downloads),
        "initial": sum(d.bytes_on_disk() for d in downloads),
    }
    stopped, pool = threading.Event(), concurrent.futures.ThreadPoolExecutor(_AT_ONCE)
    with progress.bar(None, label, unit="B", unit_scale=True, **sizes) as bar:

        def advance(count: int) -> None:
            if stopped.is_set():
                raise InterruptedError
            bar.update(count)

        try:
            running = [pool.submit(_complete, download, advance) for download in downloads]
            for finished in concurrent.futures.as_completed(running):
                finished.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


def _complete(download: Download, advance: Callable[[int], None]) -> None:
    partial, failures = download.partial, 0
    partial.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{partial}.lock"):
        if download.target.exists():
            return
        partial.touch()
        while (start := partial.stat().st_size) < download.size:
            fault = "the source sent nothing"
            try:
                _append(download, start, advance)
            except Exception as error:
                if isinstance(error, InterruptedError) or _is_the_disks(error):
                    raise
                fault = first_line(error)
            failures = 0 if partial.stat().st_size > start else failures + 1
            if failures == _TRIES:
                raise DownloadError(f"Cannot download {download.url}: {fault}.")
        if start != download.size or download.sha256 not in ("", _sha256(download)):
            partial.unlink()
            raise DownloadError(f"{download.url} arrived with the wrong size or checksum.")
        partial.replace(download.target)


def _append(download: Download, start: int, advance: Callable[[int], None]) -> None:
    end = min(start + _RANGE, download.size)
    with _request(download.url, download.headers, start, end) as response:
        response.raise_for_status()
        with download.partial.open("ab") as file:
            if response.status_code != 206:  # This server sends only whole files.
                file.truncate(0)
                advance(-start)
            for chunk in response.iter_bytes():
                advance(file.write(chunk))


def _request(url: str, headers: Mapping[str, str], start: int, end: int) -> Any:
    headers = {**headers, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    return utils.http_stream_backoff("GET", url, headers=headers, timeout=_SECONDS, max_retries=2)


def _is_the_disks(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno is not None


def _sha256(download: Download) -> str:
    if not download.sha256:
        return ""
    with download.partial.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
