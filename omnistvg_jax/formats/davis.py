"""DAVIS's folders of indexed PNGs, and the `meta_expressions.json` of Ref-DAVIS and MeViS."""

import dataclasses
import io
import pathlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from omnistvg_jax.core import fields, json_stream, limits, outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, whole_number

VOID = 255  # The annotators' mark for pixels that belong to no object.
# PASCAL VOC's colours, which DAVIS uses: an index's bits are dealt to the channels' top bits.
_PALETTE = [
    sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3))
    for index in range(256)
    for channel in range(3)
]


@dataclasses.dataclass(frozen=True)
class Expression:
    """A sentence that refers to objects of a video."""

    video: str
    key: str
    sentence: str
    frames: tuple[str, ...]  # The names of the frames that are scored, without their ending.
    object_ids: tuple[int, ...]  # Values in the video's indexed PNGs.
    annotation_ids: tuple[str, ...]  # Keys of MeViS's `mask_dict.json`.


def holds_expressions(path: pathlib.Path) -> bool:
    """BOSTVG's records have captions, where this file has one member, "videos"."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    key, first = next(iter(json_stream.members(path, "video names to records")), ("", None))
    return key == "videos" and isinstance(first, dict) and "caption" not in first


def read_expressions(path: pathlib.Path) -> list[Expression]:
    videos = dict(json_stream.members(path, '"videos" to their expressions'))["videos"]
    expressions = []
    for video, record in videos.items():
        with error_context(f"{path}, video {video!r}"):
            frames = tuple(map(str, field(record, "frames", list)))
            for key, item in field(record, "expressions", dict).items():
                with error_context(f"expression {key!r}"):
                    _check_names(video, key, *frames)
                    sentence, ids = field(item, "exp", str), _list(item.get("obj_id"))
                    objects = tuple(whole_number(_number(id_), "obj_id") for id_ in ids)
                    masks = tuple(map(str, _list(item.get("anno_id"))))
                expressions.append(Expression(video, key, sentence, frames, objects, masks))
    if not expressions:
        raise UserError(f"{path} holds no expression.")
    return expressions


def _check_names(*names: str) -> None:
    for name in names:
        if not name.strip(".") or fields.leaves_folder(name) or "\0" in name:
            raise UserError(f"{name!r} cannot be the name of a file in the data set.")


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def index_map(masks: Iterable[tuple[int, np.ndarray]], shape: tuple[int, int]) -> np.ndarray:
    """Paints (object number, mask) pairs. Where they overlap, the smaller object is in front."""
    indices = np.zeros(shape, np.uint8)
    for number, mask in sorted(masks, key=lambda pair: -np.count_nonzero(pair[1])):
        limits.check(number, VOID - 1, "An indexed PNG cannot hold {} objects")
        indices[mask] = number
    return indices


def write(folder: pathlib.Path, frames: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes (name, indices) pairs, and removes the other frames of an earlier command."""
    folder.mkdir(parents=True, exist_ok=True)
    stale = set(folder.glob("*.png"))
    for name, indices in frames:
        (image := Image.fromarray(indices)).putpalette(_PALETTE)
        image.save(content := io.BytesIO(), "PNG")
        outputs.write(path := folder / f"{name}.png", content.getvalue())
        stale.discard(path)
    for path in stale:
        outputs.remove_stale(path, ())


def frame_files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Returns a sequence's PNGs in order, by their names without the ending."""
    paths = (path for path in folder.glob("[!.]*") if path.suffix.lower() == ".png")
    return {path.stem: path for path in sorted(paths, key=lambda path: path.stem.zfill(20))}


def read(path: pathlib.Path) -> np.ndarray:
    """Returns the object numbers [H, W]. A mask in black and white has the one object 1."""
    try:
        with Image.open(path) as image:
            values, is_indexed = (
                np.asarray(image.convert("RGB") if image.mode == "RGBA" else image),
                image.mode == "P",
            )
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a whole PNG: {error}") from error
    if values.ndim == 3:
        if values.shape[-1] != 3 or np.ptp(values, axis=-1).any():
            raise UserError(f"{path} holds colours. Save the object numbers as an indexed PNG.")
        values = values[..., 0]
    if not is_indexed and np.isin(values, (0, VOID)).all():
        return (values > 0).astype(np.uint8)
    return np.where(values == VOID, 0, values)
