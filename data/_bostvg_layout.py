"""Downloads BOSTVG, and arranges its files as `annos/` and `videos/` by their contents."""

import collections
import contextlib
import itertools
import logging
import pathlib
import re
import shutil
from pathlib import PurePosixPath

from omnistvg_jax.core import disks, hosts, storage
from omnistvg_jax.core.downloads import DownloadError
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations
from omnistvg_jax.pipelines import builder, hub_data

_log = logging.getLogger(__name__)
_RECORD_FIELDS = {"caption", "bbox", "st_frame", "end_frame"}


def download_and_arrange(hub_name: str, folder: pathlib.Path) -> None:
    """Fills `folder`. An interrupted call can be repeated, because `annos/` appears last."""
    is_writer, staging = disks.is_writer(folder), folder / hub_data.STAGING
    with hosts.synchronized(), builder.locked(staging) if is_writer else contextlib.nullcontext():
        is_writer = is_writer and not any(folder.glob("annos/*"))  # Another run may have finished.
        hub_data.download(hub_name, folder, is_writer)
        if is_writer:
            if not (staging / "annos").exists():
                _place_files(folder, staging / "partial")
                (staging / "partial").rename(staging / "annos")
            shutil.rmtree(staging / hub_data.FILES, ignore_errors=True)
            (staging / "annos").rename(folder / "annos")
            shutil.rmtree(staging)


def _place_files(folder: pathlib.Path, annos: pathlib.Path) -> None:
    """Moves the annotated videos to `folder/videos`, and writes the two splits to `annos`."""
    files, staging = hub_data.unpacked_files(folder), annos.parent
    keys = {name: videos for name, path in files.items() if (videos := _annotated_videos(path))}
    by_file_name = collections.defaultdict(list)
    for name in sorted(files.keys() - keys.keys()):
        by_file_name[name.name].append(name)
    for split, name in _find_splits(keys, staging).items():
        for key in map(PurePosixPath, keys[name]):
            target = folder / "videos" / key
            if ".." in key.parts or key.is_absolute() or target.exists():
                continue
            if (video := _find_video(key, split, by_file_name[key.name])) and files[video].exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                files[video].rename(target)
        if not (count := sum(storage.exists(folder / "videos" / key) for key in keys[name])):
            raise DownloadError(f"None of the videos that {name} names is in {staging}.")
        _log.info("%s: %s, with %d of its %d videos.", split, name, count, len(keys[name]))
        storage.write_atomically(annos / f"{split}.json", storage.read_text(files[name]).encode())


def _annotated_videos(path: pathlib.Path) -> set[str]:
    """Returns the keys of an annotation file, or an empty set for any other file."""
    with path.open("rb") as file:
        start = file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    with contextlib.suppress(UserError):
        if start.startswith(b"{") or path.name.lower().endswith(".json.gz"):
            items = annotations.iter_raw_records(path)
            is_record = {k: isinstance(x, dict) and x.keys() >= _RECORD_FIELDS for k, x in items}
            if any(is_record.values()):
                return set(is_record)
    return set()


def _find_splits(
    keys: dict[PurePosixPath, set[str]], staging: pathlib.Path
) -> dict[str, PurePosixPath]:
    """Picks the two disjoint annotation files with the most videos. Other files are subsets."""
    distinct = {frozenset(k): name for name, k in sorted(keys.items(), reverse=True)}.values()
    pairs = [(a, b) for a, b in itertools.permutations(distinct, 2) if not keys[a] & keys[b]]
    by_name = [(a, b) for a, b in pairs if (_split_of(a), _split_of(b)) == ("train", "test")]
    by_size = [(a, b) for a, b in pairs if len(keys[a]) > len(keys[b]) and _split_of(a) != "test"]
    sizes = {(a, b): len(keys[a]) + len(keys[b]) for a, b in by_name or by_size}
    if len(best := [pair for pair, size in sizes.items() if size == max(sizes.values())]) != 1:
        found = ", ".join(f"{name} ({len(k)} videos)" for name, k in keys.items()) or "none"
        raise DownloadError(
            f"Cannot tell the training and the test annotations in {staging}. Found: {found}."
        )
    return dict(zip(("train", "test"), best[0], strict=True))


def _split_of(path: PurePosixPath) -> str:
    """Returns the last split that a path mentions, such as "test" for "train_test/test.json"."""
    return "".join(re.findall("train|test", str(path).lower())[-1:])


def _find_video(key: PurePosixPath, split: str, paths: list[PurePosixPath]) -> PurePosixPath | None:
    """Among files of one name, prefers the one in the key's folders, then in the split's folder."""
    paths = [path for path in paths if path.parts[-len(key.parts) :] == key.parts] or paths
    paths = [path for path in paths if _split_of(path.parent) == split] or paths
    if len(paths) > 1:
        raise DownloadError(f"The video {key} may be {paths[0]} or {paths[1]}.")
    return paths[0] if paths else None
