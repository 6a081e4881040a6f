"""Prepared data, found and read without its source, which a pod's hosts need not have."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.formats import annotations
from omnistvg_jax.pipelines.records import RecordSummary
from omnistvg_jax.pipelines.splits import Split

FORMAT_VERSION = 1
FIRST_VERSION = "1.0.0"  # Of every builder. It stays in an index's name, so that old data is found.
_CONTENTS = "source/_videos.json"


class _Mask(tfds.decode.Decoder):
    """TFDS cannot read a tensor with fewer bytes than axes, such as one object in one frame."""

    def decode_example(self, serialized_example: Any) -> np.ndarray:
        return np.frombuffer(serialized_example["value"], bool).reshape(serialized_example["shape"])


@dataclasses.dataclass(frozen=True)
class SplitIndex:
    """Lists the splits last prepared from one source with one sampling, a file for each."""

    root: storage.Path
    name: str

    def split_names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("[!.]*.json"))

    def add(self, split: str, data_dir: str, source: pathlib.Path) -> None:
        """Records a data set, given relative to the root, and keeps its annotations beside it."""
        entry = {"format_version": FORMAT_VERSION, "data_dir": data_dir, "source": str(source)}
        copy = self._annotations(entry)
        if not copy.exists() or storage.sha256(copy) != storage.sha256(source):
            storage.write_atomically(copy, source.read_bytes())
        path, content = self._folder / f"{split}.json", storage.to_json(entry)
        if not path.exists() or path.read_bytes() != content:
            storage.write_atomically(path, content)

    def has_faults(self, data_dir: str) -> bool:
        """Tells whether any record was skipped or mended."""
        metadata = storage.read_json(self.root / data_dir / "metadata.json")
        return bool(metadata["skipped"]) or any(s.get("mended") for s in metadata["summaries"])

    def note_contents(
        self, data_dir: str, files: Callable[[], Mapping[str, list[pathlib.Path]]]
    ) -> None:
        """Keeps what tells each video from others. `files` gives each one's files."""
        if _contents(self.root / data_dir):
            return
        path = self.root / data_dir / _CONTENTS
        videos = {
            name: storage.fingerprint_files(own, dated=False, named=False)
            for name, own in files().items()
        }
        with contextlib.suppress(PermissionError):  # The folder may be another user's.
            storage.write_json(
                path, {"format_version": FORMAT_VERSION, "videos": videos}, indent=None
            )

    def every_version(self, summary: type[RecordSummary]) -> Iterator[Split]:
        """Yields all that the builder has prepared, from any source, for its summaries alone."""
        for path in self.root.glob("[!_.]*/[0-9]*/metadata.json"):
            with contextlib.suppress(UserError, OSError, KeyError, TypeError):
                metadata, source = storage.read_json(path), path.parent / "source" / "_"
                summaries = [summary(**fields) for fields in metadata["summaries"]]
                split = Split(
                    "train",
                    pathlib.Path(),
                    source,
                    (),
                    summaries,
                    metadata["skipped"],
                    {},
                    metadata["summaries"],
                )
                yield dataclasses.replace(split, video_digests=_contents(path.parent))

    def open(self, split: str, summary: type[RecordSummary]) -> Split:
        entry = self.entry(split)
        folder = self.root / entry["data_dir"]
        try:
            metadata, records = _load(folder)
        except _DamagedError as error:
            raise UserError(
                f"The prepared data in {folder} is damaged: {error}. Run `omnistvg prepare` where "
                "its source is."
            ) from error
        return Split(
            name=split,
            source=pathlib.Path(entry["source"]),
            annotation_path=self._annotations(entry),
            records=records,
            summaries=[summary(**fields) for fields in metadata["summaries"]],
            stored_summaries=metadata["summaries"],
            skipped=metadata["skipped"],
            builder_info=metadata.get("about", {}),
            video_digests=_contents(folder),
        )

    @property
    def _folder(self) -> storage.Path:
        return self.root / "_sources" / self.name

    def entry(self, split: str) -> dict[str, Any]:
        entry = storage.read_object(path := self._folder / f"{split}.json")
        storage.check_version(entry.get("format_version"), FORMAT_VERSION, path)
        return entry

    def _annotations(self, entry: dict[str, Any]) -> storage.Path:
        return self.root / entry["data_dir"] / "source" / pathlib.Path(entry["source"]).name


def _contents(folder: storage.Path) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError, UserError, KeyError):  # It can be made again.
        return storage.read_object(folder / _CONTENTS, FORMAT_VERSION)["videos"]
    return {}


class _DamagedError(Exception):
    pass


def _load(folder: storage.Path) -> tuple[dict[str, Any], Any]:
    """Returns the metadata and the records."""
    try:
        metadata = storage.read_object(folder / "metadata.json")
        if not metadata.keys() >= {"summaries", "skipped"}:
            raise ValueError("metadata.json lacks its summaries")
        stored = tfds.builder_from_directory(str(folder))
        decoders = {"box_mask": _Mask()} if "box_mask" in stored.info.features else None
        return metadata, stored.as_data_source("records", decoders=decoders)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # TFDS, protobuf and ArrayRecord each raise their own kinds.
        raise _DamagedError(first_line(error)) from error


def damage(folder: storage.Path) -> str:
    """Says what is missing or cut off in a prepared folder, if anything."""
    try:
        _, records = _load(folder)
        ends = np.cumsum(records.dataset_info.splits["records"].shard_lengths)
        for row in ends[ends > 0] - 1:
            records[int(row)]
    except (_DamagedError, RuntimeError) as error:  # The second is ArrayRecord's.
        return f"it is damaged: {first_line(error)}"
    if (labels := folder / "source" / annotations.PREPARED_LABELS_FILE).exists():
        with labels.open("rb") as file:
            file.seek(0, os.SEEK_END)
            file.seek(max(file.tell() - 3, 0))
            if file.read() not in (b"}}\n", b"{}\n"):
                return f"{labels.name} is cut off"
    return ""
