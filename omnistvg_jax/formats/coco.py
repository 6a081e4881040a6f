"""Frames with their boxes and masks as a COCO data set: `images/` and `annotations.json`."""

import pathlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as run_lengths

from omnistvg_jax.core import limits, outputs, storage
from omnistvg_jax.core.errors import UserError

FORMAT_VERSION = 1
_ANNOTATIONS, _IMAGES = "annotations.json", "images"


class Box(NamedTuple):
    category: str
    phrase: str
    score: float
    xyxy: np.ndarray
    segmentation: dict[str, Any] | None = None  # From `encode_mask`.


class Frame(NamedTuple):
    video: pathlib.Path
    number: int
    size: tuple[int, int]  # Width first.
    jpeg: bytes
    boxes: list[Box]


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    code = run_lengths.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": code["counts"].decode()}


def decode_mask(code: Any) -> np.ndarray:
    """Reads COCO's compressed run lengths."""
    try:
        limits.check(max(code["size"]), limits.SIDE_PIXELS, "A mask has a side of {} pixels")
        return run_lengths.decode(code).astype(bool)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{code!r:.60} is not a run-length mask: {error}") from error


def check(folder: pathlib.Path) -> None:
    for path in (folder, folder / _IMAGES):
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is not a folder; choose another name.")
    outputs.check(files(folder), [])


def files(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the paths to check before writing. One image name stands for all of them."""
    return [folder / _ANNOTATIONS, folder / _IMAGES / "frame.jpg"]


def write(folder: pathlib.Path, frames: Iterable[Frame]) -> None:
    check(folder)
    (folder / _IMAGES).mkdir(parents=True, exist_ok=True)
    images, boxes = [], list[tuple[int, Box]]()
    for image_id, frame in enumerate(frames, 1):
        # The digest tells apart videos of one name in different folders.
        stem = frame.video.stem.encode(errors="replace")[:100].decode(errors="ignore")
        name = f"{stem}_{storage.digest(str(frame.video))[:6]}_{frame.number:06d}.jpg"
        outputs.write(folder / _IMAGES / name, frame.jpeg, remember=False)
        size = {"width": frame.size[0], "height": frame.size[1]}
        source = {"video": frame.video.name, "frame": frame.number}
        images.append({"id": image_id, "file_name": name, **size, **source})
        boxes += [(image_id, box) for box in frame.boxes]
    ids = {name: n for n, name in enumerate(sorted({box.category for _, box in boxes}), 1)}
    content = {
        "info": {"description": "Model-labelled by omnistvg_jax", "format_version": FORMAT_VERSION},
        "licenses": [],
        "categories": [{"id": ids[name], "name": name, "supercategory": "object"} for name in ids],
        "images": images,
        "annotations": [
            {"id": n, "image_id": image_id, "category_id": ids[box.category], **_fields(box)}
            for n, (image_id, box) in enumerate(boxes, 1)
        ],
    }
    outputs.write(folder / _ANNOTATIONS, storage.to_json(content, indent=None))


def _fields(box: Box) -> dict[str, Any]:
    corners = box.xyxy.astype(float).round(2)
    x, y, width, height = np.hstack([corners[:2], corners[2:] - corners[:2]]).round(2).tolist()
    geometry = {"bbox": [x, y, width, height], "area": round(width * height, 2), "iscrowd": 0}
    if box.segmentation:
        geometry["area"] = int(run_lengths.area(box.segmentation))
    return geometry | {
        "segmentation": box.segmentation or [],
        "score": box.score,
        "phrase": box.phrase,
    }
