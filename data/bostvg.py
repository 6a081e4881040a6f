"""The TFDS builder for BOSTVG, and for any folder in its layout (docs/data.md)."""

import functools
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from ml_collections import ConfigDict

from omnistvg_jax import annotations
from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines import builder, decoding
from omnistvg_jax.preprocessing import sampling
from omnistvg_jax.synthetic import shapes

_HOW_TO_GET_IT = (
    "Download BOSTVG from https://huggingface.co/datasets/Jelly3000/OmniSTVG, unpack it so that "
    "a folder holds annos/ and videos/, and pass --config.data.source=FOLDER. "
    "Or try --config=omnitube:demo, which needs no data."
)


class Bostvg(builder.SplitBuilder):
    """One split: each video's sampled frames as JPEGs, with its labels in those frames."""

    VERSION = tfds.core.Version("1.0.0")
    SETTINGS = ("generated_videos", "fps", "max_frames", "canvas")

    @classmethod
    def split_names(cls, data: ConfigDict) -> list[str]:
        return sorted(path.stem for path in cls._source(data).glob("annos/*.json"))

    @classmethod
    def locate(cls, data: ConfigDict, split: str) -> pathlib.Path:
        path = cls._source(data) / "annos" / f"{split}.json"
        if not path.is_file():
            present = ", ".join(cls.split_names(data))
            advice = f"The splits there are: {present}." if present else _HOW_TO_GET_IT
            raise UserError(f"There is no {path}. {advice}")
        return path

    @staticmethod
    def _source(data: ConfigDict) -> pathlib.Path:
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
    def _truths(self) -> dict[str, annotations.Grounding]:
        return annotations.read_groundings(self.annotation_path)

    @property
    def _decoder(self) -> decoding.Decoder:
        data, videos = self.settings, self.annotation_path.parents[1] / "videos"
        return decoding.Decoder(videos, data.fps, data.max_frames, data.canvas)

    def fingerprint(self) -> object:
        return [self._decoder.identity(key) for key in self._truths]

    def _info(self) -> tfds.core.DatasetInfo:
        def tensor(dtype: type, *shape: int | None) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

        return self.describe(
            "Videos with a sentence, its span and a tube for each object that it names.",
            homepage="https://github.com/JellyYao3000/OmniSTVG",
            features={
                "caption": tfds.features.Text(),
                "frames": tfds.features.Sequence(tfds.features.Tensor(shape=(), dtype=np.str_)),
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

    def records(self) -> Iterator[builder.Record | builder.Skipped]:
        for key, pending in self._decoder.decode_all(self._truths, self.scratch):
            try:
                yield self._record(key, pending.result())
            except UserError as error:
                yield builder.Skipped(key, str(error))

    def _record(self, key: str, video: dict[str, Any]) -> builder.Record:
        truth = self._truths[key]
        if truth.end <= truth.start:
            raise UserError(f"st_frame {truth.start + 1} is after end_frame {truth.end}.")
        if not truth.caption.strip():
            raise UserError("The caption is empty.")
        labels = sampling.sample_labels(truth, np.array(video["frame_ids"]))
        size = {"width": truth.width, "height": truth.height}
        summary = {
            "caption": truth.caption,
            "length": len(video["frame_ids"]),
            "span": labels["span"].tolist(),
            "positions": [tube.position_id for tube in truth.tubes],
            "categories": [tube.category for tube in truth.tubes],
        }
        return builder.Record(key, {"caption": truth.caption, **size, **video, **labels}, summary)
