"""The TFDS builder for BOSTVG, and for any folder in its layout (docs/data.md)."""

import collections
import contextlib
import dataclasses
import functools
import logging
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import tensorflow_datasets as tfds
from omnistvg_jax.datasets._bostvg_layout import download_and_arrange

from omnistvg_jax.core import storage
from omnistvg_jax.core.downloads import DownloadError
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.core.recipe import VideoDataConfig
from omnistvg_jax.formats import annotations
from omnistvg_jax.language.positions import PositionBaseVotes
from omnistvg_jax.media import images, video
from omnistvg_jax.pipelines import builder, decoding, hub_data, prepared
from omnistvg_jax.pipelines.checks import diagnostics
from omnistvg_jax.pipelines.checks import tubes as checks
from omnistvg_jax.pipelines.labels import sample_labels
from omnistvg_jax.pipelines.records import TubeSummary
from omnistvg_jax.pipelines.synthetic import shapes

_log = logging.getLogger(__name__)
_DEMO_SEED = 20250313  # Users are unlikely to pass this one to `omnistvg generate`.


class Bostvg(builder.SplitBuilder[VideoDataConfig]):
    """Stores each record's labels in its video's sampled frames, and names the frames' file."""

    VERSION = tfds.core.Version("2.0.0")
    READS_VERSIONS: tuple[str, ...] = ("1.1.0",)  # It holds the frames in its rows.
    SUMMARY = TubeSummary
    SETTINGS: tuple[str, ...] = ("generated_videos", "fps", "max_frames", "canvas", "position_base")
    HOW_TO_GET_IT = (
        "Download BOSTVG from https://huggingface.co/datasets/Jelly3000/OmniSTVG, unpack it so "
        "that a folder holds annos/ and videos/, and pass --config.data.source=FOLDER. "
        "Or try --config=omnitube:demo, which needs no data."
    )
    VIDEOS = "../videos"  # Relative to the annotation file's folder.
    HUB_NAME = "Jelly3000/OmniSTVG"

    @staticmethod
    def source(data: VideoDataConfig) -> pathlib.Path:
        if data.source or not (count := data.generated_videos):
            return pathlib.Path(data.source).expanduser()
        folder = builder.local_dir(data) / "omnistvg_shapes" / f"v{shapes.VERSION}_{count}"
        with builder.locked(folder):
            if not (folder / "annos" / "test.json").exists():
                shapes.generate(folder, {"train": count, "test": -(-count // 10)}, _DEMO_SEED)
        return folder

    @classmethod
    def file_names(cls, data: VideoDataConfig) -> dict[str, tuple[str, ...]]:
        names = {p.name.partition(".json")[0] for p in cls.source(data).glob("annos/[!.]*.json*")}
        return {name: (f"annos/{name}.json",) for name in ("train", *sorted(names))}

    @classmethod
    def locate(cls, data: VideoDataConfig, split: str) -> pathlib.Path:
        if not (data.source or data.generated_videos or cls.split_names(data)):
            raise UserError("Name the data set's folder with --config.data.source=FOLDER.")
        return super().locate(data, split)

    @classmethod
    def read(cls, path: pathlib.Path) -> annotations.Records:
        """Parses an annotation file and finds its videos. Another format overrides this."""
        records, videos = cls.parse(path), cls._video_dir(path)
        for key, label in records.annotations.items():
            if (name := storage.name_on_disk(videos, label.video or key)) != (label.video or key):
                records.annotations[key] = dataclasses.replace(label, video=name)
        return records

    @classmethod
    def parse(cls, path: pathlib.Path) -> annotations.Records:
        return annotations.read_records(path)

    @classmethod
    def can_download(cls, data: VideoDataConfig) -> bool:
        folder = pathlib.Path(data.source).expanduser()
        return cls.name.startswith("bostvg") and hub_data.can_fill(folder, "bostvg")

    @classmethod
    def download(cls, data: VideoDataConfig, *, dry_run: bool = False) -> None:
        try:
            if not dry_run:
                download_and_arrange(cls.HUB_NAME, cls.source(data))
            elif not hub_data.is_complete(cls.source(data)):
                hub_data.list_files(cls.HUB_NAME, cls.source(data))
        except DownloadError as error:  # Amended in place, as the other hosts know of this error.
            error.args = (
                f"{error}\nIf the data set is gated, accept its terms on its page and run `hf auth "
                f"login`. Otherwise do it by hand. {cls.HOW_TO_GET_IT}",
            )
            raise

    @classmethod
    def has_videos(cls, data: VideoDataConfig, split: str) -> bool:
        return any(cls._video_dir(cls.locate(data, split)).glob("[!.]*"))

    @classmethod
    def _video_dir(cls, annotation_path: pathlib.Path) -> pathlib.Path:
        return pathlib.Path(os.path.normpath(annotation_path.parent / cls.VIDEOS))

    @classmethod
    def inspect(
        cls,
        data: VideoDataConfig,
        path: pathlib.Path,
        decode: bool,
        model_check: diagnostics.ModelCheck,
    ) -> diagnostics.AnnotationCheck:
        arguments = cls.read(path), cls._video_dir(path), cast(int, data.position_base), decode
        return checks.inspect(*arguments, model_check, keeps_absent=cls._keeps_absent(data))

    @classmethod
    def _keeps_absent(cls, data: VideoDataConfig) -> bool:
        """Tells whether the model can learn from a record that marks its sentence as absent."""
        return False

    @classmethod
    def position_base(cls, data: VideoDataConfig, split: str) -> int:
        """Infers the base from the split's labels or, if they are ambiguous, from all splits."""
        votes = cls._votes(path := cls.locate(data, split))
        pooled = (cls._votes(cls.locate(data, name)) for name in cls.split_names(data))
        if (base := votes.base) is None and (base := PositionBaseVotes.pooled(pooled).base) is None:
            raise UserError(
                f"It is unclear how 'position_id' counts the words in {path}: {votes}. Look at the "
                "words that `omnistvg check` lists, and pass --config.data.position_base=0 or 1."
            )
        return base

    @classmethod
    def _votes(cls, path: pathlib.Path) -> PositionBaseVotes:
        """Caches the votes on disk, since a large annotation file takes a minute to read."""
        cache = Journal.cached(["positions", str(path.resolve())])
        if (counts := cache.get(key := (cls.name, prepared.annotation_digest(path)))) is None:
            votes = PositionBaseVotes.count(checks.labelled_captions(cls.read(path).annotations))
            cache.add(key, counts := dataclasses.astuple(votes))
        return PositionBaseVotes(*counts)

    @functools.cached_property
    def _records(self) -> annotations.Records:
        return self.read(self.annotation_path)

    @functools.cached_property
    def _keys_by_video(self) -> dict[decoding.VideoKey, list[str]]:
        keys = collections.defaultdict(list)
        for key, label in self._records.annotations.items():
            keys[label.video or key, label.segment, label.file_frames].append(key)
        return keys

    @property
    def _folder(self) -> pathlib.Path:
        return self._video_dir(self.annotation_path)

    def _sampling(self) -> tuple[Any, ...]:
        return self.settings.fps, self.settings.max_frames, self.settings.canvas

    def video_paths(self) -> list[pathlib.Path]:
        return [self._folder / name for name in dict.fromkeys(v[0] for v in self._keys_by_video)]

    def fingerprint(self) -> object:
        folder, sampling = self._folder, self._sampling()
        digests = (decoding.sampling_digest(folder, v, *sampling) for v in self._keys_by_video)
        return [self.settings.position_base, *dict.fromkeys(digests)]

    def content_fingerprint(self) -> str:
        return storage.digest(list(map(video.video_fingerprint, self.video_paths())))

    def files_by_video(self) -> dict[str, list[pathlib.Path]]:
        paths = {name: self._folder / name for name, *_ in self._keys_by_video}
        return {name: images.files_of(path) for name, path in paths.items() if storage.exists(path)}

    def matches_v1_decoding(self) -> bool:
        return all(map(video.matches_v1_decoding, self.video_paths()))

    def builder_info(self) -> dict[str, Any]:
        return {"videos": self.VIDEOS}

    def write_scoring_files(self, folder: pathlib.Path) -> None:
        with storage.atomic_path(folder / annotations.PREPARED_LABELS_FILE) as partial:
            annotations.dump(partial, self._records.annotations)

    def features(self) -> dict[str, Any]:
        def tensor(dtype: type, *shape: int | None) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

        return {
            "caption": tfds.features.Text(),
            "frames_file": tfds.features.Text(),  # A name in the `FrameStore`.
            "frame_ids": tensor(np.int32, None),
            "num_frames": np.int32,
            "fps": tensor(np.float64),
            "width": np.int32,
            "height": np.int32,
            "span": tensor(np.int32, 2),
            "boxes_cxcywh": tensor(np.float32, None, None, 4),
            "box_mask": tensor(np.bool_, None, None),
        }

    def undecoded(self) -> dict[str, decoding.VideoKey]:
        names = {self._decoder.file_name(key): key for key in self._keys_by_video}
        stored = self.frames.names()
        return {name: key for name, key in names.items() if name not in stored}

    def decode_into(self, videos: Mapping[str, decoding.VideoKey]) -> None:
        names = {key: name for name, key in videos.items()}

        def decode(key: decoding.VideoKey) -> object:
            return self._decoder(key, names[key])

        for _, future in decoding.map_videos(decode, names, os.cpu_count() or 1, "Decoding"):
            with contextlib.suppress(UserError):  # The host that builds the split reports it.
                future.result()

    @functools.cached_property
    def _decoder(self) -> decoding.CachingDecoder:
        return decoding.CachingDecoder(self._folder, self.frames, *self._sampling())

    def _decode(self, videos: list[decoding.VideoKey]) -> decoding.VideoFutures:
        _log.info("Decoding %d of %d videos.", len(self.undecoded()), len(videos))
        return decoding.map_videos(self._decoder, videos, os.cpu_count() or 1, "Preparing")

    def generate_records(self) -> Iterator[builder.PreparedRecord | builder.SkippedRecord]:
        for key, faults in self._records.faults.items():
            yield builder.SkippedRecord(key, " ".join(faults))
        row = 0
        with contextlib.closing(self._decode(list(self._keys_by_video))) as decoded:
            for video_key, future in decoded:
                first_row = row
                for key in self._keys_by_video[video_key]:
                    try:
                        features, summary = self._record(key, future.result())
                    except UserError as error:
                        yield builder.SkippedRecord(key, str(error))
                        continue
                    if row > first_row and "frames_file" in features:  # The first row has it.
                        features["frames_file"] = ""
                        summary |= {"row": first_row, "sentence_row": row}
                    yield builder.PreparedRecord(key, features, summary | {"video": video_key[0]})
                    row += 1

    def _record(self, key: str, decoded: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns one annotation's row and summary, or raises `UserError` if it is unusable."""
        label, features = self._records.annotations[key], dict(decoded)
        if annotations.is_absent(label) and not self._keeps_absent(self.settings):
            raise UserError(checks.ABSENT_IS_SKIPPED)
        sizes = tuple(features.pop("size")), tuple(features.pop("stored_size"))
        metadata = video.VideoMetadata(*sizes, features["num_frames"], features.pop("bad_packets"))
        problems = checks.find_problems(label, metadata, cast(int, self.settings.position_base))
        if message := diagnostics.error_message(problems):
            raise UserError(message)
        features |= {"caption": label.caption, "width": label.width, "height": label.height}
        features |= sample_labels(label, np.array(features["frame_ids"]), metadata.num_frames)
        return features, {
            "caption": label.caption,
            "length": len(features["frame_ids"]),
            "span": features["span"].tolist(),
            "positions": [tube.position_id for tube in label.tubes],
            "categories": [tube.category for tube in label.tubes],
            "mended": diagnostics.warning_kinds(problems),
        }
