"""The TFDS builder for a folder of queries and features (docs/moments.md)."""

import collections
import functools
import math
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
import tqdm
from ml_collections import ConfigDict

from omnistvg_jax import feature_files, queries, storage
from omnistvg_jax.checks import moments as checks
from omnistvg_jax.errors import UserError
from omnistvg_jax.extractors import hub
from omnistvg_jax.extractors.sentences import SentenceEncoder
from omnistvg_jax.fields import within
from omnistvg_jax.pipelines import builder
from omnistvg_jax.queries import Query
from omnistvg_jax.synthetic import events


class Moments(builder.SplitBuilder):
    """One split. A row holds the features of a sentence, or of a video that sentences share."""

    VERSION = tfds.core.Version("1.0.0")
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
    def file_names(cls, data: ConfigDict) -> dict[str, tuple[str, ...]]:
        """Returns the names that each split's file may have, the preferred one first."""
        found = {path.name.partition(".jsonl")[0] for path in cls._source(data).glob("*.jsonl*")}
        return {name: (f"{name}.jsonl",) for name in ("train", *sorted(found))}

    @classmethod
    def _files(cls, data: ConfigDict) -> dict[str, pathlib.Path]:
        found: dict[str, pathlib.Path] = {}
        for split, names in cls.file_names(data).items():
            for path in (cls._source(data) / f"{n}{end}" for n in names for end in ("", ".gz")):
                if path.is_file():
                    found.setdefault(split, path)
        return found

    @classmethod
    def split_names(cls, data: ConfigDict) -> list[str]:
        return sorted(cls._files(data))

    @classmethod
    def locate(cls, data: ConfigDict, split: str) -> pathlib.Path:
        if split not in (files := cls._files(data)):
            names = " or ".join(cls.file_names(data).get(split, [f"split {split!r}"]))
            advice = f"The splits there are: {', '.join(files)}." if files else cls.HOW_TO_GET_IT
            raise UserError(f"{cls._source(data)} has no {names}. {advice}")
        return files[split]

    @staticmethod
    def _source(data: ConfigDict) -> pathlib.Path:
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
    def _queries(self) -> dict[str, Query]:
        return queries.read_queries(self.annotation_path)

    @functools.cached_property
    def _folders(self) -> feature_files.Folders:
        root = pathlib.Path(self.settings.features or self.annotation_path.parent).expanduser()
        return feature_files.Folders(root, self.settings)

    @property
    def _reads_sentences(self) -> bool:
        """Supplied features go by qid, which other formats and the resplits number differently."""
        numbered = queries.is_json_lines(self.annotation_path) and not self.settings.resplit
        return numbered and self._folders.has_sentences

    def companions(self) -> list[storage.Path]:
        return queries.companions(self.annotation_path)

    def about(self) -> dict[str, Any]:
        data = self.settings
        [first, *others] = map(self._folders.folder, data.video_features)
        note = feature_files.read_note(first)
        if note.get("clip_seconds", data.clip_seconds) != data.clip_seconds:
            raise UserError(
                f"{first} has a feature every {note['clip_seconds']} seconds. Pass "
                f"--config.data.clip_seconds={note['clip_seconds']}."
            )
        return {
            "extractor": "" if others else note.get("extractor", hub.canonical(data.extractor)),
            "clip_seconds": data.clip_seconds,
            "video_widths": list(data.video_widths),
            "sentence_encoder": hub.canonical(data.sentence_encoder),
        }

    def fingerprint(self) -> object:
        vids = dict.fromkeys(query.vid for query in self._queries.values())
        paths = [path for vid in vids for path in self._folders.video_paths(vid)]
        if self._reads_sentences:
            paths += map(self._folders.sentence_path, self._queries.values())
        if missing := [path for path in paths if not path.is_file()]:
            raise UserError(
                f"{len(missing)} of {len(paths)} feature files are missing, first {missing[0]}. "
                "config.data.features and video_features say where they are, and `omnistvg "
                "features` makes CLIP's."
            )
        stamps = [
            (s.st_size, s.st_mtime_ns) for s in (p.stat() for p in (*paths, *self.companions()))
        ]
        return [self.about(), [self.settings[name] for name in self.SETTINGS], stamps]

    def _info(self) -> tfds.core.DatasetInfo:
        rows = tfds.features.Tensor(shape=(None, None), dtype=np.float16, encoding="bytes")
        return self.describe(
            "Features of videos and of sentences that describe moments in them.",
            homepage="https://github.com/jayleicn/moment_detr",
            features={"features": rows},
        )

    def records(self) -> Iterator[builder.Record | builder.Skipped]:
        """Writes the videos first, so that a fault in them is found before sentences are encoded."""
        by_video = collections.defaultdict(list)
        for query in self._queries.values():
            by_video[query.vid].append(query)
        usable = []
        for row, (vid, own) in enumerate(tqdm.tqdm(by_video.items(), "Reading", unit="video")):
            clips = self._clips(vid, max(query.duration for query in own))
            yield builder.Record(vid, {"features": clips}, None)
            for query in own:
                if faults := checks.faults(query):
                    yield builder.Skipped(str(query.qid), " ".join(faults))
                else:
                    usable.append((query, {"row": row, **_summary(query, len(clips))}))
        sentences = self._sentences([query for query, _ in usable])
        for row, (query, summary) in enumerate(tqdm.tqdm(usable, "Encoding"), len(by_video)):
            words = feature_files.normalized(next(sentences))
            summary |= {"sentence_row": row, "tokens": len(words)}
            yield builder.Record(str(query.qid), {"features": words}, summary)

    def _clips(self, vid: str, duration: float) -> np.ndarray:
        data, clips = self.settings, self._folders.video(vid)
        if fault := checks.length_fault(len(clips), duration, data.clip_seconds):
            raise UserError(f"{self._folders.video_paths(vid)[0]}: {fault}")
        clips = clips[: math.ceil(duration / data.clip_seconds)]
        if len(clips) > data.max_frames:
            raise UserError(
                f"The video {vid!r} has {len(clips)} clips, and config.data.max_frames is "
                f"{data.max_frames}. Raise it, or use longer clips."
            )
        return clips

    def _sentences(self, usable: list[Query]) -> Iterator[np.ndarray]:
        data = self.settings
        if self._reads_sentences:
            yield from map(self._folders.sentence, usable)
            return
        encode, tokens = SentenceEncoder(data.sentence_encoder), []
        if encode.width != data.sentence_width:
            raise UserError(
                f"{data.sentence_encoder} gives features of width {encode.width}. Pass "
                f"--config.data.sentence_width={encode.width}."
            )
        for query in usable:
            with within(f"{self.annotation_path}, query {query.qid}"):
                tokens.append(encode.tokens(query.sentence))
        yield from encode(tokens)


def _summary(query: Query, length: int) -> dict[str, Any]:
    summary = {
        "video": query.vid,
        "caption": query.sentence,
        "length": length,
        "duration": query.duration,
        "windows": query.windows.clip(0, query.duration).tolist(),
        "mended": [queries.OVERRUN] * query.overran,
    }
    if query.clip_ids is not None and query.ratings is not None:
        summary["grades"] = np.column_stack([query.clip_ids, query.ratings.sum(1)]).tolist()
    return summary
