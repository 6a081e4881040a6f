"""Arranges downloaded files as BOSTVG's `annos/` and `videos/`, going by what they hold."""

import collections
import contextlib
import itertools
import logging
import pathlib
import re
import shutil
from collections.abc import Iterable
from pathlib import PurePosixPath

from omnistvg_jax.core import storage
from omnistvg_jax.core.downloads import DownloadError
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations
from omnistvg_jax.pipelines import hub_data

_log = logging.getLogger(__name__)
_FIELDS = {"caption", "bbox", "st_frame", "end_frame"}


def arrange(folder: pathlib.Path) -> None:
    """It goes on after a kill: `annos/` appears last, and whole."""
    if not (annos := folder / hub_data.STAGING / "annos").exists():
        _place(folder, partial := annos.with_name("partial"))
        partial.rename(annos)
    hub_data.discard_files(folder)
    annos.rename(folder / "annos")
    shutil.rmtree(annos.parent)


def _place(folder: pathlib.Path, annos: pathlib.Path) -> None:
    files, staging = hub_data.contents(folder), annos.parent
    keys = {name: own for name, path in files.items() if (own := _videos_named_in(path))}
    splits, by_name = _splits(keys, staging), collections.defaultdict(list)
    for name in sorted(files.keys() - keys.keys()):
        by_name[name.name].append(name)
    for split, name in splits.items():
        for key in map(PurePosixPath, keys[name]):
            target = folder / "videos" / key
            if ".." in key.parts or key.is_absolute() or target.exists():
                continue
            if (found := _match(key, split, by_name[key.name])) and files[found].exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                files[found].rename(target)
        if not (count := sum(storage.exists(folder / "videos" / key) for key in keys[name])):
            raise DownloadError(f"None of the videos that {name} names is in {staging}.")
        _log.info("%s: %s, with %d of its %d videos.", split, name, count, len(keys[name]))
        text = storage.read_text(files[name])
        storage.write_atomically(annos / f"{split}.json", text.encode())


def _videos_named_in(path: pathlib.Path) -> set[str]:
    """Returns none for a file that holds no annotations."""
    with path.open("rb") as file:
        start = file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    with contextlib.suppress(UserError):
        if start.startswith(b"{") or path.name.lower().endswith(".json.gz"):
            members = annotations.iter_raw_records(path)
            records = {key: isinstance(x, dict) and x.keys() >= _FIELDS for key, x in members}
            if any(records.values()):
                return set(records)
    return set()


def _splits(keys: dict[PurePosixPath, set[str]], staging: pathlib.Path) -> dict[str, PurePosixPath]:
    """The splits are the two files of different videos that hold most, as others are subsets."""
    distinct = {frozenset(own): name for name, own in sorted(keys.items(), reverse=True)}.values()
    pairs = [(a, b) for a, b in itertools.permutations(distinct, 2) if not keys[a] & keys[b]]
    named = [(a, b) for a, b in pairs if _says(a, "train") and _says(b, "test")]
    larger = [(a, b) for a, b in pairs if len(keys[a]) > len(keys[b]) and not _says(a, "test")]
    sizes = {(a, b): len(keys[a]) + len(keys[b]) for a, b in named or larger}
    if len(best := [pair for pair, size in sizes.items() if size == max(sizes.values())]) != 1:
        found = ", ".join(f"{name} ({len(own)} videos)" for name, own in keys.items()) or "none"
        raise DownloadError(
            f"Cannot tell the training and the test annotations in {staging}. Found: {found}."
        )
    return dict(zip(("train", "test"), best[0], strict=True))


def _says(name: PurePosixPath, split: str) -> bool:
    """Goes by the last mention of a split, as in "train_test/test.json"."""
    return re.findall("train|test", str(name).lower())[-1:] == [split]


def _match(key: PurePosixPath, split: str, named: Iterable[PurePosixPath]) -> PurePosixPath | None:
    """Of several files of its name, a video is the one in its own folders, or in its split's."""
    choices = list(dict.fromkeys(named))
    for fits in (
        lambda p: p.parts[-len(key.parts) :] == key.parts,
        lambda p: _says(p.parent, split),
    ):
        choices = list(filter(fits, choices)) or choices
    if len(choices) > 1:
        raise DownloadError(f"The video {key} may be {choices[0]} or {choices[1]}.")
    return choices[0] if choices else None
