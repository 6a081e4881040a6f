"""The TFDS builder for BOSTVG, and for any folder in its layout (docs/data.md)."""

import collections
import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import tensorflow_datasets as tfds
from omnistvg_jax.datasets._bostvg_layout import arrange

from omnistvg_jax.core import disks, hosts, storage
from omnistvg_jax.core.downloads import DownloadError
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.core.recipe import VideoDataConfig
from omnistvg_jax.formats import annotations
from omnistvg_jax.language.positions import PositionBaseVotes
from omnistvg_jax.media.images import files_of
from omnistvg_jax.media.video import VideoMetadata, matches_v1_decoding, video_fingerprint
from omnistvg_jax.pipelines import builder, decoding, hub_data
from omnistvg_jax.pipelines.checks import diagnostics
from omnistvg_jax.pipelines.checks import tubes as checks
from omnistvg_jax.pipelines.labels import sample_labels
from omnistvg_jax.pipelines.records import TubeSummary
from omnistvg_jax.pipelines.synthetic import shapes


class Bostvg(builder.SplitBuilder[VideoDataConfig]):
    """One split: each video's sampled frames as JPEGs, with its labels in those frames."""

    # Version 1.0.0 skipped or mended records whose frames were numbered at a constant rate, and
    # those of VidSTG and HC-STVG with a box outside the frame. See also `Video.is_plain`.
    VERSION = tfds.core.Version("1.1.0")
    SUMMARY = TubeSummary
    SETTINGS: tuple[str, ...] = ("generated_videos", "fps", "max_frames", "canvas", "position_base")
    HOW_TO_GET_IT = (
        "Download BOSTVG from https://huggingface.co/datasets/Jelly3000/OmniSTVG, unpack it so "
        "that a folder holds annos/ and videos/, and pass --config.data.source=FOLDER. "
        "Or try --config=omnitube:demo, which needs no data."
    )
    VIDEOS = "../videos"  # From the annotation file's folder.
    HUB_NAME = "Jelly3000/OmniSTVG"

    @classmethod
    def can_download(cls, data: VideoDataConfig) -> bool:
        """Only a folder named BOSTVG is filled, so that a mistyped path starts no download."""
        folder = pathlib.Path(data.source).expanduser()
        if not cls.name.startswith("bostvg") or folder.name.upper() != "BOSTVG" or folder.is_file():
            return False
        return (folder / hub_data.STAGING).exists() or not any(folder.glob("[!.]*"))

    @classmethod
    def check_download(cls, data: VideoDataConfig) -> None:
        with cls._saying_how_to_get_it():
            if not hub_data.is_complete(folder := cls.source(data)):
                hub_data.list_files(cls.HUB_NAME, folder)

    @classmethod
    def download(cls, data: VideoDataConfig) -> None:
        writes = disks.is_writer(folder := cls.source(data))
        with contextlib.ExitStack() as stack, hosts.synchronized(), cls._saying_how_to_get_it():
            if writes:
                stack.enter_context(builder.locked(folder / hub_data.STAGING))
            writes = writes and not cls.split_names(data)  # Another run may have held the lock.
            hub_data.download(cls.HUB_NAME, folder, writes)
            if writes:
                arrange(folder)

    @classmethod
    @contextlib.contextmanager
    def _saying_how_to_get_it(cls) -> Iterator[None]:
        try:
            yield
        except DownloadError as error:
            raise UserError(
                f"{error}\nIf the data set is gated, accept its terms on its page and run `hf auth "
                f"login`. Otherwise do it by hand. {cls.HOW_TO_GET_IT}"
            ) from error

    @classmethod
    def file_names(cls, data: VideoDataConfig) -> dict[str, tuple[str, ...]]:
        found = {
            path.name.partition(".json")[0] for path in cls.source(data).glob("annos/[!.]*.json*")
        }
        return {name: (f"annos/{name}.json",) for name in ("train", *sorted(found))}

    @classmethod
    def locate(cls, data: VideoDataConfig, split: str) -> pathlib.Path:
        if not (data.source or data.generated_videos or cls.split_names(data)):
            raise UserError("Name the data set's folder with --config.data.source=FOLDER.")
        return super().locate(data, split)

    @classmethod
    def read(cls, path: pathlib.Path) -> annotations.Records:
        records, videos = annotations.read_records(path), cls._videos(path)
        for key, truth in records.annotations.items():
            if (name := storage.name_on_disk(videos, truth.video or key)) != (truth.video or key):
                records.annotations[key] = dataclasses.replace(truth, video=name)
        return records

    @classmethod
    def has_videos(cls, data: VideoDataConfig, split: str) -> bool:
        return any(cls._videos(cls.locate(data, split)).glob("[!.]*"))

    @classmethod
    def _videos(cls, path: pathlib.Path) -> pathlib.Path:
        return pathlib.Path(os.path.normpath(path.parent / cls.VIDEOS))

    @classmethod
    def inspect(
        cls,
        data: VideoDataConfig,
        path: pathlib.Path,
        decode: bool,
        for_model: diagnostics.ModelCheck,
    ) -> diagnostics.AnnotationCheck:
        base = cast(int, data.position_base)
        return checks.inspect(cls.read(path), cls._videos(path), base, decode, for_model)

    @classmethod
    def position_base(cls, data: VideoDataConfig, split: str) -> int:
        """Where its own labels leave it unclear, those of all the splits are asked."""
        own = cls._votes(path := cls.locate(data, split))
        every = (cls._votes(cls.locate(data, name)) for name in cls.split_names(data))
        if (base := own.base) is None and (base := PositionBaseVotes.pooled(every).base) is None:
            raise UserError(
                f"It is unclear how 'position_id' counts the words in {path}: {own}. Look at the "
                "words that `omnistvg check` lists, and pass --config.data.position_base=0 or 1."
            )
        return base

    @classmethod
    def _votes(cls, path: pathlib.Path) -> PositionBaseVotes:
        """They are kept, since a large data set's annotations take a minute to read."""
        journal = Journal.cached(["positions", str(path.resolve())])
        work = cls.name, storage.sha256(path)
        if (kept := journal.get(work)) is None:
            kept = dataclasses.astuple(
                PositionBaseVotes.count(checks.labelled(cls.read(path).annotations))
            )
            journal.add(work, kept)
        return PositionBaseVotes(*kept)

    @staticmethod
    def source(data: VideoDataConfig) -> pathlib.Path:
        if data.source or not data.generated_videos:
            return pathlib.Path(data.source).expanduser()
        count = data.generated_videos
        folder = builder.local_dir(data) / "omnistvg_shapes" / f"v{shapes.VERSION}_{count}"
        with builder.locked(folder):
            if not (folder / "annos" / "test.json").exists():
                # A seed that users are unlikely to give `omnistvg generate` for a fresh test.
                shapes.generate(folder, {"train": count, "test": -(-count // 10)}, seed=20250313)
        return folder

    @functools.cached_property
    def _records(self) -> annotations.Records:
        return self.read(self.annotation_path)

    @functools.cached_property
    def _keys(self) -> dict[decoding.VideoKey, list[str]]:
        """The records of each video or segment, whose frames are stored once."""
        keys = collections.defaultdict(list)
        for key, truth in self._records.annotations.items():
            keys[truth.video or key, truth.segment, truth.file_frames].append(key)
        return keys

    @property
    def _folder(self) -> pathlib.Path:
        return self._videos(self.annotation_path)

    def _sampling(self) -> tuple[Any, ...]:
        return self.settings.fps, self.settings.max_frames, self.settings.canvas

    def fingerprint(self) -> object:
        sampling = self._sampling()
        videos = dict.fromkeys(decoding.identity(self._folder, key, sampling) for key in self._keys)
        return [self.settings.position_base, *videos]

    def video_paths(self) -> list[pathlib.Path]:
        return [self._folder / name for name in dict.fromkeys(key[0] for key in self._keys)]

    def stamp(self) -> str:
        return storage.digest(list(map(video_fingerprint, self.video_paths())))

    def files_by_video(self) -> dict[str, list[pathlib.Path]]:
        names = dict.fromkeys(key[0] for key in self._keys)
        present = (name for name in names if storage.exists(self._folder / name))
        return {name: files_of(self._folder / name) for name in present}

    def is_plain(self) -> bool:
        return all(map(matches_v1_decoding, self.video_paths()))

    def about(self) -> dict[str, Any]:
        return {"videos": self.VIDEOS}

    def write_companions(self, folder: pathlib.Path) -> None:
        with storage.atomic_path(folder / annotations.PREPARED_LABELS_FILE) as partial:
            annotations.dump(partial, self._records.annotations)

    def _pictures(self) -> dict[str, Any]:
        return {"frames": tfds.features.Sequence(tfds.features.Tensor(shape=(), dtype=np.str_))}

    def _info(self) -> tfds.core.DatasetInfo:
        def tensor(dtype: type, *shape: int | None) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

        return self.describe(
            "Videos with a sentence, its span and a tube for each object that it names.",
            homepage="https://github.com/JellyYao3000/OmniSTVG",
            features={
                "caption": tfds.features.Text(),
                **self._pictures(),
                "frame_ids": tensor(np.int32, None),
                "num_frames": np.int32,
                "fps": tensor(np.float64),
                "width": np.int32,
                "height": np.int32,
                "span": tensor(np.int32, 2),
                "boxes_cxcywh": tensor(np.float32, None, None, 4),
                "box_mask": tensor(np.bool_, None, None),
            },
        )

    def records(self) -> Iterator[builder.PreparedRecord | builder.SkippedRecord]:
        for key, faults in self._records.faults.items():
            yield builder.SkippedRecord(key, " ".join(faults))
        yield from self._usable()

    def decode_share(self, index: int, count: int) -> dict[str, pathlib.Path]:
        decoder, keys = decoding.CachingDecoder(self._folder, *self._sampling()), list(self._keys)
        for _, pending in decoder.decode_all(keys[index::count], self.scratch):
            with contextlib.suppress(UserError):  # The host that builds the split meets it again.
                pending.result()
        return {str(key): decoder.kept(key, self.scratch) for key in keys}

    def _usable(self) -> Iterator[builder.PreparedRecord | builder.SkippedRecord]:
        """Yields an item for each annotation that could be read."""
        row, decoder = 0, decoding.CachingDecoder(self._folder, *self._sampling())
        for source, pending in decoder.decode_all(self._keys, self.scratch):
            first = row
            for key in self._keys[source]:
                try:
                    features, summary = self._record(key, pending.result())
                except UserError as error:
                    yield builder.SkippedRecord(key, str(error))
                    continue
                if row > first:
                    features["frames"] = []
                    summary |= {"row": first, "sentence_row": row}
                yield builder.PreparedRecord(key, features, summary | {"video": source[0]})
                row += 1

    def _record(self, key: str, video: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        truth, video = self._records.annotations[key], dict(video)
        sizes = tuple(video.pop("size")), tuple(video.pop("stored_size"))
        facts = VideoMetadata(*sizes, video["num_frames"], video.pop("bad_packets"))
        problems = checks.problems(truth, facts, cast(int, self.settings.position_base))
        if fault := diagnostics.errors(problems):
            raise UserError(fault)
        if truth.end <= truth.start:
            raise UserError(checks.NOTHING_FOUND)
        labels = sample_labels(truth, np.array(video["frame_ids"]), facts.num_frames)
        size = {"width": truth.width, "height": truth.height}
        summary = {
            "caption": truth.caption,
            "length": len(video["frame_ids"]),
            "span": labels["span"].tolist(),
            "positions": [tube.position_id for tube in truth.tubes],
            "categories": [tube.category for tube in truth.tubes],
            "mended": diagnostics.mended(problems),
        }
        return {"caption": truth.caption, **size, **video, **labels}, summary
