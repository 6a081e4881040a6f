"""The base class of the TFDS builders in `data/`."""

import abc
import contextlib
import itertools
import logging
import pathlib
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import filelock
import tensorflow_datasets as tfds

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.core.recipe import DataConfig
from omnistvg_jax.core.storage import digest
from omnistvg_jax.pipelines import prepared
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, ModelCheck
from omnistvg_jax.pipelines.frame_store import FrameStore
from omnistvg_jax.pipelines.prepared import FIRST_VERSION, SplitIndex
from omnistvg_jax.pipelines.records import RecordSummary

_log = logging.getLogger(__name__)
D = TypeVar("D", bound=DataConfig)


class PreparedRecord(NamedTuple):
    key: str
    features: dict[str, Any]
    summary: dict[str, Any] | None  # The fields of `SUMMARY`, or None for a row that others share.


class SkippedRecord(NamedTuple):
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
    """Returns a lock that keeps concurrent runs from writing the same folder."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(f"{folder}.lock")


def _config_name(v1_name: str, content_fingerprint: str) -> str:
    return digest([v1_name, content_fingerprint])


class SplitBuilder(tfds.core.GeneratorBasedBuilder, Generic[D], skip_registration=True):  # type: ignore[call-arg]
    """Builds one split as a TFDS data set.

    The TFDS config is named by a digest of the annotations, videos and settings, so any change
    builds a new folder. Class methods look at the source; instance methods build the split.
    """

    SETTINGS: tuple[str, ...]  # The fields of `config.data`, besides `source`, that affect records.
    SUMMARY: type[RecordSummary]
    HOW_TO_GET_IT: str  # Shown when the source is missing.
    READS_VERSIONS: tuple[str, ...] = ()  # Earlier versions whose builds are used as they are.
    SHARES_VIDEOS = False  # Whether a video may be in several splits.

    def __init__(self, settings: D, split: str) -> None:
        self.settings, self.split = settings, split
        self.annotation_path = path = self.locate(settings, split)
        root = local_dir(settings)
        self._lock_path = root / self.name / "_partial" / digest(str(path.resolve()))
        self.frames = FrameStore.of_builder(self.index(settings).root)
        self._v1_name = digest([prepared.annotation_digest(path), self.fingerprint()])
        self._content = self.content_fingerprint()
        name = _config_name(self._v1_name, self._content)
        if (folder := root / self.name / name / str(self.VERSION)).exists():
            with locked(self._lock_path):
                if damage := prepared.find_damage(folder, self.frames):
                    _log.warning("Preparing %s again, since %s.", folder, damage)
                    shutil.rmtree(folder)
        super().__init__(data_dir=root, config=tfds.core.BuilderConfig(name=name))

    @staticmethod
    @abc.abstractmethod
    def source(data: D) -> pathlib.Path:
        """Returns the data set's folder, generating the data if the config asks for that."""

    @classmethod
    @abc.abstractmethod
    def file_names(cls, data: D) -> dict[str, tuple[str, ...]]:
        """Returns each split's possible file names in that folder, the preferred one first."""

    @classmethod
    @abc.abstractmethod
    def inspect(
        cls, data: D, path: pathlib.Path, decode: bool, model_check: ModelCheck
    ) -> AnnotationCheck:
        """Finds every problem of one annotation file, by the rules of `generate_records`."""

    @abc.abstractmethod
    def fingerprint(self) -> object:
        """Returns, as JSON values, the settings and the input files' sizes and dates."""

    @abc.abstractmethod
    def content_fingerprint(self) -> str:
        """Returns a digest of samples of the input files, to notice an edit that keeps the date."""

    @abc.abstractmethod
    def files_by_video(self) -> dict[str, list[pathlib.Path]]:
        """Returns the files that hold each video, keyed by `RecordSummary.video`."""

    @abc.abstractmethod
    def features(self) -> dict[str, Any]:
        """Returns the TFDS features of a row."""

    @abc.abstractmethod
    def generate_records(self) -> Iterator[PreparedRecord | SkippedRecord]:
        """Yields the rows to store, and the annotations that cannot be used."""

    @abc.abstractmethod
    def builder_info(self) -> dict[str, Any]:
        """Returns what a task needs to know about how the records were made."""

    @abc.abstractmethod
    def write_scoring_files(self, folder: pathlib.Path) -> None:
        """Writes the files that scoring needs besides the annotation file."""

    def undecoded(self) -> dict[str, Any]:
        """Returns the videos that `frames` lacks, by their files' names, for the hosts to share."""
        return {}

    def decode_into(self, videos: Mapping[str, Any]) -> None:
        """Decodes a share of another host's `undecoded`, under that host's names."""

    def matches_v1_decoding(self) -> bool:
        """Returns whether version 1.0.0 decoded these videos as they are decoded now."""
        return True

    @classmethod
    def has_videos(cls, data: D, split: str) -> bool:
        """Returns False if this host has the annotations but not the videos."""
        return True

    @classmethod
    def position_base(cls, data: D, split: str) -> int:
        """Returns whether the split's labels count a caption's words from 0 or from 1."""
        return 0

    @classmethod
    def can_download(cls, data: D) -> bool:
        """Returns whether `download` can fetch this missing source."""
        return False

    @classmethod
    def download(cls, data: D, *, dry_run: bool = False) -> None:
        """Downloads the source, on every host. A dry run only checks that it would succeed."""

    @classmethod
    def index(cls, data: D) -> SplitIndex:
        source = data.source and str(pathlib.Path(data.source).expanduser().resolve())
        name = digest([source, FIRST_VERSION, *cls._index_settings(data)])
        return SplitIndex(prepared_dir(data) / cls.name, name)

    @classmethod
    def _index_settings(cls, data: D) -> list[Any]:
        return [getattr(data, field) for field in cls.SETTINGS]

    @classmethod
    def _annotation_files(cls, data: D) -> dict[str, pathlib.Path]:
        files: dict[str, pathlib.Path] = {}
        for split, names in cls.file_names(data).items():
            for path in (cls.source(data) / f"{n}{end}" for n in names for end in ("", ".gz")):
                if path.is_file():
                    files.setdefault(split, path)
        return files

    @classmethod
    def split_names(cls, data: D) -> list[str]:
        return sorted(cls._annotation_files(data))

    @classmethod
    def locate(cls, data: D, split: str) -> pathlib.Path:
        """Returns the split's annotation file, or raises an error that says how to get it."""
        if split not in (files := cls._annotation_files(data)):
            names = " or ".join(cls.file_names(data).get(split, [f"split {split!r}"]))
            advice = f"The splits there are: {', '.join(files)}." if files else cls.HOW_TO_GET_IT
            raise UserError(f"{cls.source(data)} has no {names}. {advice}")
        return files[split]

    def find_prepared(self) -> str | None:
        """Returns the folder of an up-to-date build, relative to the index's root, if any."""
        root, current = self.index(self.settings).root, f"{self.builder_config.name}/{self.version}"

        def is_complete(data_dir: str) -> bool:
            # The copy of the annotations is written last. `__init__` checked the local build.
            has_copy = (root / data_dir / "source" / self.annotation_path.name).exists()
            is_checked = data_dir == current and not storage.is_remote(root)
            return has_copy and (
                is_checked or not prepared.find_damage(root / data_dir, self.frames)
            )

        earlier = (f"{self.builder_config.name}/{version}" for version in self.READS_VERSIONS)
        if found := next(filter(is_complete, (current, *earlier)), None):
            return found
        v1 = f"{self._v1_name}/{FIRST_VERSION}"
        return v1 if is_complete(v1) and self._can_reuse_v1(root / v1) else None

    def _can_reuse_v1(self, folder: storage.Path) -> bool:
        """Version 1.0.0 stored no content fingerprint, so its first use here stores one."""
        if (stored := folder / "source" / "_stamp").exists():
            return stored.read_text() == self._content
        metadata = storage.read_json(folder / "metadata.json")
        had_problems = metadata["skipped"] or any(s.get("mended") for s in metadata["summaries"])
        if had_problems or not self.matches_v1_decoding():
            return False
        with contextlib.suppress(OSError):  # The folder may be another user's.
            storage.write_atomically(stored, self._content.encode())
        return True

    def prepare(self) -> None:
        """Builds the split unless it is up to date, and points the index at it."""
        index = self.index(self.settings)
        if not (data_dir := self.find_prepared()):
            data_dir = f"{self.builder_config.name}/{self.version}"
            self._build(pathlib.Path(self.data_dir))
            if storage.is_remote(index.root):
                storage.copy_tree(pathlib.Path(self.data_dir), index.root / data_dir)
        if not prepared.read_video_digests(index.root / data_dir):
            prepared.write_video_digests(index.root / data_dir, self.files_by_video())
        index.add(self.split, data_dir, self.annotation_path.absolute())

    def _build(self, folder: pathlib.Path) -> None:
        with locked(self._lock_path), contextlib.redirect_stdout(None):
            for abandoned in folder.parent.glob("incomplete.*"):  # Left by a killed TFDS build.
                shutil.rmtree(abandoned, ignore_errors=True)
            tfds.disable_progress_bar()
            offline = tfds.download.DownloadConfig(try_download_gcs=False)
            try:
                self.download_and_prepare(file_format="array_record", download_config=offline)
            except (OSError, RuntimeError) as error:  # ArrayRecord raises RuntimeError.
                raise OSError(
                    f"Cannot prepare the data in {folder}: {first_line(error)}. The same "
                    "command continues from here; --config.data.prepared_dir chooses another disk."
                ) from error
            self.write_scoring_files(folder / "source")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(self.features()),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: object) -> dict[str, Any]:
        return {"records": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        summaries, skipped, rows, frame_files = [], {}, itertools.count(), set()
        for record in self.generate_records():
            if isinstance(record, SkippedRecord):
                skipped[record.key] = record.reason
            else:
                yield (row := next(rows)), record.features
                frame_files.add(record.features.get("frames_file"))
                if record.summary is not None:
                    summaries.append({"key": record.key, "row": row, **record.summary})
        if not summaries:
            first = next((f" {key}: {reason}" for key, reason in skipped.items()), "")
            raise UserError(f"{self.annotation_path} has no usable record.{first}")
        self.info.metadata.update(summaries=summaries, skipped=skipped, about=self.builder_info())
        if sizes := self.frames.sizes(filter(None, frame_files)):
            self.info.metadata.update(frame_files=sizes)
