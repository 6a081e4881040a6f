"""Folders of features: a `.npz` file for each video or sentence, and a note of what made them."""

import dataclasses
import io
import pathlib
from typing import Any

import numpy as np

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import FeatureDataConfig
from omnistvg_jax.formats.queries import Query

FORMAT_VERSION = 1
_NOTE = "extractor.json"


def read_extractor_info(folder: pathlib.Path) -> dict[str, Any]:
    """Returns the `extractor` and `clip_seconds` of a folder that `omnistvg features` wrote."""
    if not (folder / _NOTE).is_file():
        return {}
    return storage.read_object(folder / _NOTE, FORMAT_VERSION)


def write_extractor_info(folder: pathlib.Path, note: dict[str, Any]) -> None:
    outputs.write(folder / _NOTE, storage.to_json({"format_version": FORMAT_VERSION, **note}))


def pack(**arrays: Any) -> bytes:
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def write(path: pathlib.Path, **arrays: Any) -> None:
    storage.write_atomically(path, pack(**arrays))


def read(path: pathlib.Path, key: str) -> np.ndarray:
    if not storage.exists(path):
        raise UserError(f"{path} is missing.")
    try:
        with np.load(path) as stored:
            features = np.asarray_chkfinite(stored[key], np.float32)
    except PermissionError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's parser each raise their own kinds.
        raise UserError(f"{path} must be a .npz file with finite numbers under {key!r}.") from error
    if features.ndim != 2 or not features.size:
        raise UserError(f"{path} must hold rows of features, not the shape {features.shape}.")
    return features


def source_fingerprint(path: pathlib.Path) -> str:
    """Returns the stamp of the video that a file was made from, if it says."""
    with np.load(path) as stored:
        return str(stored.get("source", ""))


def normalized(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return (features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-5)).astype(np.float16)


@dataclasses.dataclass(frozen=True)
class FeatureFolders:
    """The features that a config's data fields name, under `root`."""

    root: pathlib.Path
    data: FeatureDataConfig

    def folder(self, name: str) -> pathlib.Path:
        """Lighthouse leaves "_features" off the names that Moment-DETR gave."""
        short = self.root / name.removesuffix("_features")
        return short if short.is_dir() and not (self.root / name).is_dir() else self.root / name

    @property
    def has_sentences(self) -> bool:
        return bool(name := self.data.sentence_features) and self.folder(name).is_dir()

    def video_paths(self, vid: str) -> list[pathlib.Path]:
        folders = map(self.folder, self.data.video_features)
        return [folder / storage.name_on_disk(folder, f"{vid}.npz") for folder in folders]

    def sentence_path(self, query: Query) -> pathlib.Path:
        name = query.qid if isinstance(query.qid, str) else f"qid{query.qid}"
        return self.folder(self.data.sentence_features) / f"{name}.npz"

    def video(self, vid: str) -> np.ndarray:
        """Joins the sources, cut to the shortest."""
        parts = []
        for path, width in zip(self.video_paths(vid), self.data.video_widths, strict=True):
            parts.append(normalized(read(path, "features")))
            _check_width(path, parts[-1], width, "video_widths")
        return np.concatenate([part[: min(map(len, parts))] for part in parts], axis=1)

    def sentence(self, query: Query) -> np.ndarray:
        features = read(path := self.sentence_path(query), "last_hidden_state")
        _check_width(path, features, self.data.sentence_width, "sentence_width")
        return features


def _check_width(path: pathlib.Path, features: np.ndarray, width: int, field: str) -> None:
    if features.shape[1] != width:
        raise UserError(
            f"{path} has features of width {features.shape[1]}, but config.data.{field} says "
            f"{width}."
        )
