"""Finds which hosts share a disk, and copies files between those that do not.

As in `hosts`, every host has to make the same calls.
"""

import contextlib
import pathlib
import uuid
from collections.abc import Mapping
from typing import Any

import jax

from omnistvg_jax.core import hosts, progress, storage

_CHUNK = 2**26


def writer_hosts(folder: storage.Path) -> list[int]:
    """Returns, for each host, the first host that sees the same folder. That one writes there."""
    count, own = jax.process_count(), jax.process_index()
    if count == 1 or storage.is_remote(folder):
        return [0] * count
    token = hosts.gather(uuid.uuid4().hex)[0]
    markers = [folder / f".host-{token}-{host}" for host in range(count)]
    with hosts.synchronized(), contextlib.suppress(OSError):  # Nobody writes to such a folder.
        folder.mkdir(parents=True, exist_ok=True)
        markers[own].touch()
    found = hosts.gather(next((host for host in range(own) if markers[host].exists()), own))
    with hosts.synchronized(), contextlib.suppress(OSError):
        markers[own].unlink()
    return found


def is_writer(folder: storage.Path) -> bool:
    return writer_hosts(folder)[jax.process_index()] == jax.process_index()


def copy_missing_files(paths: Mapping[str, pathlib.Path], wanted: bool) -> None:
    """Gives each host that wants them the files that it lacks and another has.

    Args:
        paths: where this host keeps each file, by a name that all hosts use for it.
        wanted: true on at most one of the hosts that share a disk.
    """
    if jax.process_count() == 1:
        return
    sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
    held: dict[str, tuple[int, int]] = {}
    for host, own in enumerate(hosts.gather(sizes)):
        held = {name: (host, size) for name, size in own.items()} | held
    lacking = {name for name in held if wanted and name in paths and name not in sizes}
    if not (names := sorted(set().union(*hosts.gather(lacking)))):
        return
    shown = {"total": sum(held[name][1] for name in names), "disable": not hosts.is_first()}
    with (
        hosts.synchronized(),
        progress.bar(None, "Copying between hosts", unit="B", unit_scale=True, **shown) as bar,
    ):
        for name in names:
            _send(paths.get(name), *held[name], receives=name in lacking)
            bar.update(held[name][1])


def sync_folder(folder: pathlib.Path, wanted: bool) -> None:
    """Does so for all that any host has in its `folder`."""
    own = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    names = {name for each in hosts.gather(own) for name in each if not name.endswith(".partial")}
    copy_missing_files({name: folder / name for name in names}, wanted)


def _send(path: Any, sender: int, size: int, *, receives: bool) -> None:
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(path.open("rb")) if jax.process_index() == sender else None
        if receives:
            target = stack.enter_context(stack.enter_context(storage.atomic_path(path)).open("wb"))
        for _ in range(0, size, _CHUNK):
            chunk = hosts.broadcast(source.read(_CHUNK) if source else b"", sender)
            if receives:
                target.write(chunk)
