"""Prepared data, found and read without its source, which a pod's hosts need not have."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.pipelines.records import Summary
from omnistvg_jax.pipelines.splits import Split

FORMAT_VERSION = 1
FIRST_VERSION = "1.0.0"  # Of every builder. It stays in an index's name, so that old data is found.
_CONTENTS = "source/_videos.json"


class _Mask(tfds.decode.Decoder):
    """TFDS cannot read a tensor with fewer bytes than axes, such as one object in one frame."""

    def decode_example(self, serialized_example: Any) -> np.ndarray:
        return np.frombuffer(serialized_example["value"], bool).reshape(serialized_example["shape"])


@dataclasses.dataclass(frozen=True)
class Index:
    """Lists the splits last prepared from one source with one sampling, a file for each."""

    root: storage.Path
    name: str

    def split_names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("[!.]*.json"))

    def add(self, split: str, data_dir: str, source: pathlib.Path) -> None:
        """Records a data set, given relative to the root, and keeps its annotations beside it."""
        entry = {"format_version": FORMAT_VERSION, "data_dir": data_dir, "source": str(source)}
        if not (copy := self._annotations(entry)).exists():
            storage.write_atomically(copy, source.read_bytes())
        if split not in self.split_names() or self.entry(split) != entry:
            storage.write_json(self._folder / f"{split}.json", entry)

    def has_faults(self, data_dir: str) -> bool:
        """Tells whether any record was skipped or mended."""
        metadata = storage.read_json(self.root / data_dir / "metadata.json")
        return bool(metadata["skipped"]) or any(s.get("mended") for s in metadata["summaries"])

    def note_contents(
        self, data_dir: str, files: Callable[[], Mapping[str, list[pathlib.Path]]]
    ) -> None:
        """Keeps what tells each video from others. `files` gives each one's files."""
        if (path := self.root / data_dir / _CONTENTS).exists():
            return
        videos = {
            name: storage.stamp(own, dated=False, named=False) for name, own in files().items()
        }
        with contextlib.suppress(PermissionError):  # The folder may be another user's.
            storage.write_json(
                path, {"format_version": FORMAT_VERSION, "videos": videos}, indent=None
            )

    def every_version(self, summary: type[Summary]) -> Iterator[Split]:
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
                yield dataclasses.replace(split, contents=_contents(path.parent))

    def open(self, split: str, summary: type[Summary]) -> Split:
        entry = self.entry(split)
        folder = self.root / entry["data_dir"]
        metadata = storage.read_json(folder / "metadata.json")
        stored = tfds.builder_from_directory(str(folder))
        decoders = {"box_mask": _Mask()} if "box_mask" in stored.info.features else None
        return Split(
            name=split,
            source=pathlib.Path(entry["source"]),
            annotation_path=self._annotations(entry),
            records=stored.as_data_source("records", decoders=decoders),
            summaries=[summary(**fields) for fields in metadata["summaries"]],
            stored=metadata["summaries"],
            skipped=metadata["skipped"],
            about=metadata.get("about", {}),
            contents=_contents(folder),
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
    path = folder / _CONTENTS
    return storage.read_object(path, FORMAT_VERSION)["videos"] if path.exists() else {}
