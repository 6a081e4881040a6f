"""What the TFDS builders in `data/` share: naming, locking, summaries and skipped records."""

import abc
import contextlib
import dataclasses
import itertools
import logging
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import filelock
import tensorflow_datasets as tfds

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import DataConfig
from omnistvg_jax.core.storage import digest
from omnistvg_jax.pipelines import prepared
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, ModelCheck
from omnistvg_jax.pipelines.prepared import FIRST_VERSION, SplitIndex
from omnistvg_jax.pipelines.records import RecordSummary

_log = logging.getLogger(__name__)
D = TypeVar("D", bound=DataConfig)


@dataclasses.dataclass(frozen=True)
class PreparedRecord:
    key: str
    features: dict[str, Any]
    summary: dict[str, Any] | None  # The fields of `SUMMARY`; None for a row that others share.


@dataclasses.dataclass(frozen=True)
class SkippedRecord:
    key: str
    reason: str


def prepared_dir(data: DataConfig) -> storage.Path:
    folder = data.prepared_dir or tfds.core.constants.get_default_data_dir()
    return storage.absolute(storage.to_path(str(folder)))


def local_dir(data: DataConfig) -> pathlib.Path:
    """Returns where data is built. ArrayRecord reads from a bucket, but cannot write to one."""
    if storage.is_remote(folder := prepared_dir(data)):
        return pathlib.Path.home() / "tensorflow_datasets"
    return pathlib.Path(folder)


def locked(folder: pathlib.Path) -> filelock.BaseFileLock:
    """Lets runs that share prepared data take turns at making it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(f"{folder}.lock")


def _stamped(name: str, stamp: str) -> str:
    return digest([name, stamp])


class SplitBuilder(tfds.core.GeneratorBasedBuilder, Generic[D], skip_registration=True):  # type: ignore[call-arg]
    """Builds one split. The TFDS config is named after the source, so a change makes a new one."""

    # The fields of `config.data`, besides `source`, that shape the records.
    SETTINGS: tuple[str, ...]
    SUMMARY: type[RecordSummary]
    HOW_TO_GET_IT: str
    SHARES_VIDEOS = False  # Whether a video may be in several splits.

    def __init__(self, settings: D, split: str) -> None:
        self.settings, self.split = settings, split
        self.annotation_path = self.locate(settings, split)
        root = local_dir(settings)
        # Work in progress outlives an interruption, and corrections to the annotations after it.
        self.scratch = root / self.name / "_partial" / digest(str(self.annotation_path.resolve()))
        content = storage.sha256(self.annotation_path)
        self._first_name, self._stamp = digest([content, self.fingerprint()]), self.stamp()
        name = _stamped(self._first_name, self._stamp)
        if (folder := root / self.name / name / str(self.VERSION)).exists():
            with locked(self.scratch):
                if fault := prepared.damage(folder):
                    _log.warning("Preparing %s again, since %s.", folder, fault)
                    shutil.rmtree(folder)
        super().__init__(data_dir=root, config=tfds.core.BuilderConfig(name=name))

    @classmethod
    def index(cls, data: D) -> SplitIndex:
        source = data.source and str(pathlib.Path(data.source).expanduser().resolve())
        name = digest([source, FIRST_VERSION, *(getattr(data, field) for field in cls.SETTINGS)])
        return SplitIndex(prepared_dir(data) / cls.name, name)

    @classmethod
    def _files(cls, data: D) -> dict[str, pathlib.Path]:
        found: dict[str, pathlib.Path] = {}
        for split, names in cls.file_names(data).items():
            for path in (cls.source(data) / f"{n}{end}" for n in names for end in ("", ".gz")):
                if path.is_file():
                    found.setdefault(split, path)
        return found

    @classmethod
    def split_names(cls, data: D) -> list[str]:
        return sorted(cls._files(data))

    @classmethod
    def locate(cls, data: D, split: str) -> pathlib.Path:
        if split not in (files := cls._files(data)):
            names = " or ".join(cls.file_names(data).get(split, [f"split {split!r}"]))
            advice = f"The splits there are: {', '.join(files)}." if files else cls.HOW_TO_GET_IT
            raise UserError(f"{cls.source(data)} has no {names}. {advice}")
        return files[split]

    @classmethod
    def has_videos(cls, data: D, split: str) -> bool:
        """False if the annotations are there, but the disk with the videos is not."""
        return True

    @classmethod
    def position_base(cls, data: D, split: str) -> int:
        """Finds from where that split's labels count the words, if they point at words."""
        return 0

    @classmethod
    def can_download(cls, data: D) -> bool:
        """Tells whether the source, which has no split, is one that `download` gets."""
        return False

    @classmethod
    def check_download(cls, data: D) -> None:
        """Refuses at once a download that cannot succeed."""

    @classmethod
    def download(cls, data: D) -> None:
        """Fills the source's folder. Every host calls it."""

    @staticmethod
    @abc.abstractmethod
    def source(data: D) -> pathlib.Path:
        """Returns the data set's folder, generating the data if the config asks for that."""

    @classmethod
    @abc.abstractmethod
    def file_names(cls, data: D) -> dict[str, tuple[str, ...]]:
        """Returns the names that each split's file may have there, the preferred one first."""

    @classmethod
    @abc.abstractmethod
    def inspect(
        cls, data: D, path: pathlib.Path, decode: bool, for_model: ModelCheck
    ) -> AnnotationCheck:
        """Finds every problem of one annotation file, by the rules that `records` applies."""

    @abc.abstractmethod
    def fingerprint(self) -> object:
        """Returns, fit for JSON, all that shapes the records besides the annotation file."""

    @abc.abstractmethod
    def stamp(self) -> str:
        """Tells the videos or features from others of the same size and date."""

    @abc.abstractmethod
    def files_by_video(self) -> dict[str, list[pathlib.Path]]:
        """Returns the files that hold each video, by the name that summaries give it."""

    def is_plain(self) -> bool:
        """Tells whether the first version read the videos as they are read now."""
        return True

    @abc.abstractmethod
    def records(self) -> Iterator[PreparedRecord | SkippedRecord]:
        """Yields an item for each annotation. A summary's `mended` lists its mended faults."""

    def decode_share(self, index: int, count: int) -> dict[str, pathlib.Path]:
        """Does one of `count` shares of the work of `records`. It names all the shares' files."""
        return {}

    def write_companions(self, folder: pathlib.Path) -> None:
        """Writes what scoring needs beside the copy of the annotation file."""

    def about(self) -> dict[str, Any]:
        """Returns what a run should know of how the records were made."""
        return {}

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

    def prepared(self) -> str | None:
        """Returns the folder, within the index's root, of this split as the source is now."""
        index, own = self.index(self.settings), f"{self.builder_config.name}/{self.version}"

        def is_whole(data_dir: str) -> bool:
            is_there = (index.root / data_dir / "source" / self.annotation_path.name).exists()
            is_checked = data_dir == own and not storage.is_remote(index.root)
            return is_there and (is_checked or not prepared.damage(index.root / data_dir))

        if is_whole(own):
            return own
        first = f"{self._first_name}/{FIRST_VERSION}"  # Decoding it again would take hours.
        return first if is_whole(first) and self._adopt(index, first) else None

    def prepare(self) -> None:
        """Makes the index point to this split as the source is now, building it if need be."""
        index = self.index(self.settings)
        if not (relative := self.prepared()):
            relative = f"{self.builder_config.name}/{self.version}"
            self._build()
            if storage.is_remote(index.root):
                storage.copy_tree(pathlib.Path(self.data_dir), index.root / relative)
        index.note_contents(relative, self.files_by_video)
        index.add(self.split, relative, self.annotation_path.absolute())

    def _adopt(self, index: SplitIndex, data_dir: str) -> bool:
        """Data of the first version does not name its videos' stamp, so it gets it on first use."""
        if (note := index.root / data_dir / "source" / "_stamp").exists():
            return note.read_text() == self._stamp
        if index.has_faults(data_dir) or not self.is_plain():
            return False
        with contextlib.suppress(OSError):  # The folder may be another user's.
            storage.write_atomically(note, self._stamp.encode())
        return True

    def _build(self) -> None:
        folder = pathlib.Path(self.data_dir)
        with locked(self.scratch), contextlib.redirect_stdout(None):
            for abandoned in folder.parent.glob("incomplete.*"):  # TFDS's, after SIGKILL.
                shutil.rmtree(abandoned, ignore_errors=True)
            tfds.disable_progress_bar()
            try:
                self.download_and_prepare(
                    file_format="array_record",
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False),
                )
            except (OSError, RuntimeError) as error:  # ArrayRecord raises the second.
                raise OSError(
                    f"Cannot prepare the data in {folder}: {str(error).splitlines()[0]}. The same "
                    "command goes on from here; --config.data.prepared_dir chooses another disk."
                ) from error
            self.write_companions(folder / "source")
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _split_generators(self, dl_manager: object) -> dict[str, Any]:
        return {"records": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        summaries: list[dict[str, Any]] = []
        skipped, rows = {}, itertools.count()
        for item in self.records():
            if isinstance(item, SkippedRecord):
                skipped[item.key] = item.reason
            else:
                yield (row := next(rows)), item.features
                if item.summary is not None:
                    summaries.append({"key": item.key, "row": row, **item.summary})
        if not summaries:
            first = next((f" {key}: {reason}" for key, reason in skipped.items()), "")
            raise UserError(f"{self.annotation_path} has no usable record.{first}")
        self.info.metadata.update(summaries=summaries, skipped=skipped, about=self.about())
