"""Finds which hosts share a disk, and copies files between those that do not.

As in `hosts.py`, every host has to make the same calls.
"""

import contextlib
import pathlib
import uuid
from collections.abc import Mapping
from typing import Any

import jax

from omnistvg_jax.core import hosts, progress, storage

_CHUNK_BYTES = 2**26


def writer_hosts(folder: storage.Path) -> list[int]:
    """Returns, for each host, its writer: the first host that sees the same copy of `folder`."""
    count, own = jax.process_count(), jax.process_index()
    if count == 1 or storage.is_remote(folder):
        return [0] * count
    token = hosts.gather(uuid.uuid4().hex)[0]
    markers = [folder / f".host-{token}-{host}" for host in range(count)]
    with hosts.synchronized(), contextlib.suppress(OSError):  # The folder may be read-only.
        folder.mkdir(parents=True, exist_ok=True)
        markers[own].touch()
    found = hosts.gather(next((host for host in range(own) if markers[host].exists()), own))
    with hosts.synchronized(), contextlib.suppress(OSError):
        markers[own].unlink()
    return found


def is_writer(folder: storage.Path) -> bool:
    return writer_hosts(folder)[jax.process_index()] == jax.process_index()


def copy_missing_files(paths: Mapping[str, pathlib.Path], wanted: bool) -> None:
    """Copies to each host the files that it lacks and another host has.

    Args:
        paths: this host's path for each file, under a name that all hosts use for it.
        wanted: whether this host receives files. Only one host of each disk may.
    """
    if jax.process_count() == 1:
        return
    sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
    available: dict[str, tuple[int, int]] = {}  # The first host that has each file, and its size.
    for host, own in enumerate(hosts.gather(sizes)):
        available = {name: (host, size) for name, size in own.items()} | available
    missing = {name for name in available if wanted and name in paths and name not in sizes}
    if not (names := sorted(set().union(*hosts.gather(missing)))):
        return
    options = {"total": sum(available[name][1] for name in names), "disable": not hosts.is_first()}
    bar = progress.bar(None, "Copying between hosts", unit="B", unit_scale=True, **options)
    with hosts.synchronized(), bar:
        for name in names:
            _send(paths.get(name), *available[name], receives=name in missing)
            bar.update(available[name][1])


def sync_folder(folder: pathlib.Path, wanted: bool) -> None:
    """Calls `copy_missing_files` for every file that any host has in its `folder`."""
    own = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    names = {name for each in hosts.gather(own) for name in each if not name.endswith(".partial")}
    copy_missing_files({name: folder / name for name in names}, wanted)


def _send(path: Any, sender: int, size: int, *, receives: bool) -> None:
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(path.open("rb")) if jax.process_index() == sender else None
        if receives:
            target = stack.enter_context(stack.enter_context(storage.atomic_path(path)).open("wb"))
        for _ in range(0, size, _CHUNK_BYTES):
            chunk = hosts.broadcast(source.read(_CHUNK_BYTES) if source else b"", sender)
            if receives:
                target.write(chunk)
