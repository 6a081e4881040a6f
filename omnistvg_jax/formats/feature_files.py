"""Precomputed features for moment retrieval: one `.npz` file for each video or sentence."""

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
_INFO_FILE = "extractor.json"


def read_extractor_info(folder: pathlib.Path) -> dict[str, Any]:
    """Returns the `extractor` and `clip_seconds` of a folder that `omnistvg features` wrote."""
    path = folder / _INFO_FILE
    return storage.read_object(path, FORMAT_VERSION) if path.is_file() else {}


def write_extractor_info(folder: pathlib.Path, info: dict[str, Any]) -> None:
    outputs.write(folder / _INFO_FILE, storage.to_json({"format_version": FORMAT_VERSION, **info}))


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
    except Exception as error:  # zipfile, zlib and NumPy's parser each raise their own types.
        raise UserError(f"{path} must be a .npz file with finite numbers under {key!r}.") from error
    if features.ndim != 2 or not features.size:
        raise UserError(f"{path} must hold rows of features, not the shape {features.shape}.")
    return features


def source_fingerprint(path: pathlib.Path) -> str:
    """Returns the fingerprint of the video that the features came from, or "" if it has none."""
    with np.load(path) as stored:
        return str(stored.get("source", ""))


def normalized(features: np.ndarray) -> np.ndarray:
    """Returns the rows with unit L2 norm, in float16."""
    features = features.astype(np.float32)
    return (features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-5)).astype(np.float16)


@dataclasses.dataclass(frozen=True)
class FeatureFolders:
    """Reads the video and sentence features that `config.data` names, from folders in `root`."""

    root: pathlib.Path
    data: FeatureDataConfig

    def folder(self, name: str) -> pathlib.Path:
        """Finds a folder by Moment-DETR's name, or by Lighthouse's, which lacks "_features"."""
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
        """Returns [clips, D]: each extractor's normalised features, cut to the shortest."""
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
        problem = f"{path} has features of width {features.shape[1]}"
        raise UserError(f"{problem}, but config.data.{field} says {width}.")
