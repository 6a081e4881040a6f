"""What the TFDS builders in `data/` share: naming, locking, summaries and skipped records."""

import abc
import contextlib
import dataclasses
import hashlib
import json
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import filelock
import tensorflow_datasets as tfds
from ml_collections import ConfigDict

from omnistvg_jax.errors import UserError
from omnistvg_jax.splits import Split


@dataclasses.dataclass(frozen=True)
class Record:
    key: str
    features: dict[str, Any]
    summary: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Skipped:
    key: str
    reason: str


def prepared_dir(data: ConfigDict) -> pathlib.Path:
    folder = data.prepared_dir or tfds.core.constants.get_default_data_dir()
    return pathlib.Path(folder).expanduser().absolute()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def locked(folder: pathlib.Path) -> filelock.BaseFileLock:
    """Lets runs that share prepared data take turns at making it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(f"{folder}.lock")


class SplitBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Builds one split. The TFDS config is named after the source, so a change makes a new one."""

    def __init__(self, settings: ConfigDict, split: str) -> None:
        self.settings, self.split = settings, split
        self.annotation_path = self.locate(settings, split)
        root = prepared_dir(settings)
        # Work in progress outlives an interruption, and corrections to the annotations after it.
        self.scratch = root / self.name / "_partial" / digest(str(self.annotation_path.resolve()))
        content = hashlib.sha256(self.annotation_path.read_bytes()).hexdigest()
        name = digest([content, self.fingerprint()])
        super().__init__(data_dir=root, config=tfds.core.BuilderConfig(name=name))

    @classmethod
    @abc.abstractmethod
    def split_names(cls, data: ConfigDict) -> list[str]:
        """Returns the splits that the source has."""

    @classmethod
    @abc.abstractmethod
    def locate(cls, data: ConfigDict, split: str) -> pathlib.Path:
        """Returns the split's annotation file, or says how to get it."""

    @abc.abstractmethod
    def fingerprint(self) -> object:
        """Returns, fit for JSON, all that shapes the records besides the annotation file."""

    @abc.abstractmethod
    def records(self) -> Iterator[Record | Skipped]:
        """Yields an item for each annotation, in the file's order."""

    def describe(
        self, description: str, *, homepage: str, features: dict[str, Any]
    ) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=description,
            homepage=homepage,
            features=tfds.features.FeaturesDict(features),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def open(self) -> Split:
        """Returns the split, preparing it first if need be."""
        if not self.is_prepared():
            with locked(self.scratch), contextlib.redirect_stdout(None):
                tfds.disable_progress_bar()
                self.download_and_prepare(
                    file_format="array_record",
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False),
                )
                shutil.rmtree(self.scratch, ignore_errors=True)
            self.info.read_from_directory(self.data_dir)  # Another run may have prepared it.
        metadata = self.info.metadata
        records = self.as_data_source("records")
        return Split(
            self.split, self.annotation_path, records, metadata["summaries"], metadata["skipped"]
        )

    def _split_generators(self, dl_manager: object) -> dict[str, Any]:
        return {"records": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        summaries: list[dict[str, Any]] = []
        skipped = {}
        for item in self.records():
            if isinstance(item, Skipped):
                skipped[item.key] = item.reason
            else:
                yield len(summaries), item.features
                summaries.append({"key": item.key, "row": len(summaries), **item.summary})
        if not summaries:
            first = next((f" {key}: {reason}" for key, reason in skipped.items()), "")
            raise UserError(f"{self.annotation_path} has no usable record.{first}")
        self.info.metadata.update(summaries=summaries, skipped=skipped)
