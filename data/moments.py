"""The TFDS builder for a folder of queries and features (docs/moments.md)."""

import collections
import functools
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from omnistvg_jax.core import progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.core.recipe import FeatureDataConfig
from omnistvg_jax.formats import feature_files, queries
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.pipelines import builder
from omnistvg_jax.pipelines.checks import diagnostics
from omnistvg_jax.pipelines.checks import moments as checks
from omnistvg_jax.pipelines.records import MomentSummary
from omnistvg_jax.pipelines.synthetic import events
from omnistvg_jax.pretrained import hub
from omnistvg_jax.pretrained.sentences import SentenceEncoder


class Moments(builder.SplitBuilder[FeatureDataConfig]):
    """One split. A row holds the features of a sentence, or of a video that sentences share."""

    VERSION = tfds.core.Version("1.0.0")
    SHARES_VIDEOS = True  # As in the Len and Mom splits.
    SUMMARY = MomentSummary
    SETTINGS = (
        "features",
        "resplit",
        "generated_videos",
        "video_features",
        "video_widths",
        "extractor",
        "clip_seconds",
        "max_frames",
        "sentence_features",
        "sentence_encoder",
        "sentence_width",
    )
    HOW_TO_GET_IT = (
        "Pass --config.data.source=FOLDER, where FOLDER holds train.jsonl and clip_features/. "
        "Or try --config=rgtr:demo, which needs no data."
    )

    @classmethod
    def file_names(cls, data: FeatureDataConfig) -> dict[str, tuple[str, ...]]:
        found = {path.name.partition(".jsonl")[0] for path in cls.source(data).glob("[!.]*.jsonl*")}
        return {name: (f"{name}.jsonl",) for name in ("train", *sorted(found))}

    @staticmethod
    def source(data: FeatureDataConfig) -> pathlib.Path:
        if data.source or not data.generated_videos:
            return pathlib.Path(data.source).expanduser()
        count = data.generated_videos
        folder = builder.local_dir(data) / "omnistvg_events" / f"v{events.VERSION}_{count}"
        with builder.locked(folder):
            if not (folder / "test.jsonl").exists():
                events.generate(
                    folder, {"train": count, **dict.fromkeys(("val", "test"), count // 10 + 2)}
                )
        return folder

    @functools.cached_property
    def _records(self) -> tuple[dict[str, Query], dict[str, str]]:
        return queries.read_records(self.annotation_path)

    @functools.cached_property
    def _folders(self) -> feature_files.FeatureFolders:
        return _folders(self.settings, self.annotation_path)

    def write_companions(self, folder: pathlib.Path) -> None:
        for path in queries.companion_files(self.annotation_path):
            storage.write_atomically(folder / path.name, path.read_bytes())

    @classmethod
    def inspect(
        cls,
        data: FeatureDataConfig,
        path: pathlib.Path,
        decode: bool,
        for_model: diagnostics.ModelCheck,
    ) -> diagnostics.AnnotationCheck:
        folders = _folders(data, path)
        return checks.inspect(path, folders, _reads_sentences(folders, path), decode)

    def about(self) -> dict[str, Any]:
        data = self.settings
        [first, *others] = map(self._folders.folder, data.video_features)
        note = feature_files.read_extractor_info(first)
        if note.get("clip_seconds", data.clip_seconds) != data.clip_seconds:
            raise UserError(
                f"{first} has a feature every {note['clip_seconds']} seconds. Pass "
                f"--config.data.clip_seconds={note['clip_seconds']}."
            )
        return {
            "extractor": ""
            if others
            else note.get("extractor", hub.canonical_name(data.extractor)),
            "clip_seconds": data.clip_seconds,
            "video_widths": list(data.video_widths),
            "sentence_encoder": hub.canonical_name(data.sentence_encoder),
        }

    def _feature_paths(self) -> list[pathlib.Path]:
        vids = dict.fromkeys(query.vid for query in self._records[0].values())
        paths = [path for vid in vids for path in self._folders.video_paths(vid)]
        if _reads_sentences(self._folders, self.annotation_path):
            paths += map(self._folders.sentence_path, self._records[0].values())
        return paths

    def files_by_video(self) -> dict[str, list[pathlib.Path]]:
        return {q.vid: list(self._folders.video_paths(q.vid)) for q in self._records[0].values()}

    def stamp(self) -> str:
        return storage.fingerprint_files(self._feature_paths())

    def fingerprint(self) -> object:
        paths = self._feature_paths()
        if missing := [path for path in paths if not storage.exists(path)]:
            raise UserError(
                f"{len(missing)} of {len(paths)} feature files are missing, first {missing[0]}. "
                "config.data.features and video_features say where they are, and `omnistvg "
                "features` makes CLIP's."
            )
        stamps = [
            (s.st_size, s.st_mtime_ns)
            for s in (p.stat() for p in (*paths, *queries.companion_files(self.annotation_path)))
        ]
        return [self.about(), [getattr(self.settings, name) for name in self.SETTINGS], stamps]

    def _info(self) -> tfds.core.DatasetInfo:
        rows = tfds.features.Tensor(shape=(None, None), dtype=np.float16, encoding="bytes")
        return self.describe(
            "Features of videos and of sentences that describe moments in them.",
            homepage="https://github.com/jayleicn/moment_detr",
            features={"features": rows},
        )

    def records(self) -> Iterator[builder.PreparedRecord | builder.SkippedRecord]:
        """Writes the videos first, so that their faults are found before any encoding."""
        yield from itertools.starmap(builder.SkippedRecord, self._records[1].items())
        by_video = collections.defaultdict(list)
        for query in self._records[0].values():
            by_video[query.vid].append(query)
        usable = []
        for row, (vid, own) in enumerate(progress.bar(by_video.items(), "Reading", unit="video")):
            clips = checks.read_clips(self._folders, vid, max(query.duration for query in own))
            yield builder.PreparedRecord(vid, {"features": clips}, None)
            for query in own:
                if fault := diagnostics.errors(checks.problems(query)):
                    yield builder.SkippedRecord(str(query.qid), fault)
                else:
                    usable.append((query, {"row": row, **_summary(query, len(clips))}))
        sentences = self._sentences([query for query, _ in usable])
        for row, (query, summary) in enumerate(progress.bar(usable, "Encoding"), len(by_video)):
            words = feature_files.normalized(next(sentences))
            summary |= {"sentence_row": row, "tokens": len(words)}
            yield builder.PreparedRecord(str(query.qid), {"features": words}, summary)

    def _sentences(self, usable: list[Query]) -> Iterator[np.ndarray]:
        data = self.settings
        if _reads_sentences(self._folders, self.annotation_path):
            yield from map(self._folders.sentence, usable)
            return
        encode, tokens = SentenceEncoder(data.sentence_encoder), []
        if encode.width != data.sentence_width:
            raise UserError(
                f"{data.sentence_encoder} gives features of width {encode.width}. Pass "
                f"--config.data.sentence_width={encode.width}."
            )
        for query in usable:
            with error_context(f"{self.annotation_path}, query {query.qid}"):
                tokens.append(encode.tokens(query.sentence))
        yield from encode(tokens)


def _folders(data: FeatureDataConfig, path: pathlib.Path) -> feature_files.FeatureFolders:
    return feature_files.FeatureFolders(
        pathlib.Path(data.features or path.parent).expanduser(), data
    )


def _reads_sentences(folders: feature_files.FeatureFolders, path: pathlib.Path) -> bool:
    """Supplied features go by qid, which other formats and the resplits number differently."""
    return queries.is_json_lines(path) and not folders.data.resplit and folders.has_sentences


def _summary(query: Query, length: int) -> dict[str, Any]:
    summary = {
        "video": query.vid,
        "caption": query.sentence,
        "length": length,
        "duration": query.duration,
        "windows": query.windows.clip(0, query.duration).tolist(),
        "mended": diagnostics.mended(checks.problems(query)),
    }
    if query.clip_ids is not None and query.ratings is not None:
        summary["grades"] = np.column_stack([query.clip_ids, query.ratings.sum(1)]).tolist()
    return summary
