"""Prepares a split for all hosts, whichever have its source and whatever disks they share."""

import pathlib
import shutil

import jax

from omnistvg_jax.core import disks, hosts, storage
from omnistvg_jax.core.recipe import DataConfig
from omnistvg_jax.pipelines.builder import SplitBuilder


def prepare(kind: type[SplitBuilder], data: DataConfig, split: str) -> None:
    """The hosts that have the source share the decoding, and the first of them builds the split."""
    own, index = jax.process_index(), kind.index(data)
    with hosts.synchronized():
        has_source = split in kind.split_names(data)
        if has_source and split in index.split_names():
            has_source = kind.has_videos(data, split)
        able = [host for host, has in enumerate(hosts.gather(has_source)) if has]
        builder = kind(data, split) if has_source else None
        leads = builder is not None and own == able[0]
        if len(able) > 1 and any(hosts.gather(bool(builder and leads and not builder.prepared()))):
            decoded = builder.decode_share(able.index(own), len(able)) if builder else {}
            disks.copy_missing_files(decoded, wanted=leads)
        if builder and leads:
            builder.prepare()
        entry = index.entry(split) if split in index.split_names() else None
        entries = hosts.gather(entry if leads or not able else None)
    if jax.process_count() > 1 and not storage.is_remote(index.root):
        holder, entry = next((host, entry) for host, entry in enumerate(entries) if entry)
        source = builder.annotation_path.absolute() if builder else pathlib.Path(entry["source"])
        writes = disks.is_writer(index.root)
        _copy(pathlib.Path(index.root / entry["data_dir"]), source.name, holder, writes)
        with hosts.synchronized():
            if writes:
                index.add(split, entry["data_dir"], source)
                if builder:
                    shutil.rmtree(builder.scratch, ignore_errors=True)


def _copy(folder: pathlib.Path, annotations: str, holder: int, writes: bool) -> None:
    """The annotations come last, since they mark the folder as whole."""
    listed = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    names, last = hosts.gather(listed)[holder], f"source/{annotations}"
    for some in (set(names) - {last}, {last}):
        disks.copy_missing_files({name: folder / name for name in some}, writes)
