"""Finds and opens prepared data without its source, which some hosts of a pod may lack."""

import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.formats import annotations
from omnistvg_jax.pipelines.frame_store import FrameStore, RowsWithFrames
from omnistvg_jax.pipelines.records import RecordSummary
from omnistvg_jax.pipelines.splits import Split

FORMAT_VERSION = 1
FIRST_VERSION = "1.0.0"  # Part of every index's name, so that indexes survive a new version.
_VIDEO_DIGESTS = "source/_videos.json"


class _LabelDecoder(tfds.decode.Decoder):
    """TFDS cannot read a tensor with fewer bytes than axes, as with one object or with none."""

    def decode_example(self, serialized_example: Any) -> np.ndarray:
        values = np.frombuffer(serialized_example["value"], self.feature.np_dtype)
        return values.reshape(serialized_example["shape"])


@dataclasses.dataclass(frozen=True)
class SplitIndex:
    """Points to the latest build of each split, for one source path and one set of settings."""

    root: storage.Path  # The builder's folder, to which each entry's `data_dir` is relative.
    name: str

    @property
    def _folder(self) -> storage.Path:
        return self.root / "_sources" / self.name

    def split_names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("[!.]*.json"))

    def entry(self, split: str) -> dict[str, Any]:
        return storage.read_object(self._folder / f"{split}.json", FORMAT_VERSION)

    def add(self, split: str, data_dir: str, source: pathlib.Path) -> None:
        """Copies the annotation file `source` into a build, and points the split's entry at it."""
        copy = self.root / data_dir / "source" / source.name
        if not copy.exists() or annotation_digest(copy) != annotation_digest(source):
            storage.write_atomically(copy, source.read_bytes())
        entry = {"format_version": FORMAT_VERSION, "data_dir": data_dir, "source": str(source)}
        path, content = self._folder / f"{split}.json", storage.to_json(entry)
        if not path.exists() or path.read_bytes() != content:
            storage.write_atomically(path, content)

    def open(self, split: str, summary_type: type[RecordSummary]) -> Split:
        entry = self.entry(split)
        folder = self.root / entry["data_dir"]
        try:
            metadata, rows = _load(folder)
        except UserError as error:
            raise UserError(
                f"The prepared data in {folder} is damaged: {error}. Run `omnistvg prepare` where "
                "its source is."
            ) from error
        if "frame_files" in metadata:
            rows = RowsWithFrames(rows, FrameStore.of_builder(self.root))
        source = pathlib.Path(entry["source"])
        return _to_split(split, folder, source, metadata, rows, summary_type)

    def every_version(self, summary_type: type[RecordSummary]) -> Iterator[Split]:
        """Yields every build of this builder, from any source, with summaries but no rows."""
        for path in self.root.glob("[!_.]*/[0-9]*/metadata.json"):
            with contextlib.suppress(UserError, OSError, KeyError, TypeError):
                metadata = storage.read_json(path)
                yield _to_split("train", path.parent, pathlib.Path("_"), metadata, (), summary_type)


def _to_split(
    name: str, folder: storage.Path, source: pathlib.Path, metadata: Any, rows: Any, summary: type
) -> Split:
    return Split(
        name=name,
        source=source,
        annotation_path=folder / "source" / source.name,
        records=rows,
        summaries=[summary(**fields) for fields in metadata["summaries"]],
        skipped=metadata["skipped"],
        builder_info=metadata.get("about", {}),
        stored_summaries=metadata["summaries"],
        video_digests=read_video_digests(folder),
    )


def annotation_digest(path: storage.Path) -> str:
    """Returns a file's SHA-256. A local file is hashed again only after it has been written."""
    if storage.is_remote(path):
        return storage.sha256(path)
    stat = pathlib.Path(path).stat()
    return _cached_sha256(pathlib.Path(path).resolve(), stat.st_ino, stat.st_size, stat.st_ctime_ns)


@functools.lru_cache
def _cached_sha256(path: pathlib.Path, *file_version: int) -> str:
    return storage.sha256(path)


def read_video_digests(folder: storage.Path) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError, UserError, KeyError):  # They can be written again.
        return storage.read_object(folder / _VIDEO_DIGESTS, FORMAT_VERSION)["videos"]
    return {}


def write_video_digests(folder: storage.Path, files: Mapping[str, list[pathlib.Path]]) -> None:
    """Stores a digest of each video's content, which identifies it under any name."""
    videos = {n: storage.fingerprint_files(f, dated=False, named=False) for n, f in files.items()}
    content = {"format_version": FORMAT_VERSION, "videos": videos}
    with contextlib.suppress(PermissionError):  # The folder may be another user's.
        storage.write_json(folder / _VIDEO_DIGESTS, content, indent=None)


def _load(folder: storage.Path) -> tuple[dict[str, Any], Any]:
    """Returns a build's metadata and rows. A damaged build raises `UserError`."""
    try:
        metadata = storage.read_object(folder / "metadata.json")
        if not metadata.keys() >= {"summaries", "skipped"}:
            raise ValueError("metadata.json lacks its summaries")
        stored = tfds.builder_from_directory(str(folder))
        labels = {"boxes_cxcywh", "box_mask"} & set(stored.info.features)
        decoders = {name: _LabelDecoder() for name in labels} or None
        return metadata, stored.as_data_source("records", decoders=decoders)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # TFDS, protobuf and ArrayRecord each raise their own types.
        raise UserError(first_line(error)) from error


def find_damage(folder: storage.Path, frames: FrameStore) -> str:
    """Describes what is missing or truncated in a build, or returns "" if it is intact."""
    try:
        metadata, rows = _load(folder)
        shard_ends = np.cumsum(rows.dataset_info.splits["records"].shard_lengths)
        for row in shard_ends[shard_ends > 0] - 1:
            rows[int(row)]
    except (UserError, RuntimeError) as error:  # ArrayRecord raises RuntimeError.
        return f"it is damaged: {first_line(error)}"
    if (labels := folder / "source" / annotations.PREPARED_LABELS_FILE).exists():
        with labels.open("rb") as file:
            file.seek(0, os.SEEK_END)
            file.seek(max(file.tell() - 3, 0))
            if file.read() not in (b"}}\n", b"{}\n"):
                return f"{labels.name} is cut off"
    return frames.find_damage(metadata["frame_files"]) if "frame_files" in metadata else ""
