"""BOSTVG's JSON format, which holds both annotations and predictions (docs/data.md)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import field, number, table, whole, within

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Tube:
    """One object, with a box in each frame of `[start, end)`, counted from 0."""

    position_id: int
    start: int
    boxes_xyxy: np.ndarray  # [frames, 4] pixels
    category: str | None = None
    phrase: str | None = None
    score: float | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.boxes_xyxy)


@dataclasses.dataclass(frozen=True)
class Grounding:
    """A sentence, the frames `[start, end)` of its event, and the objects that it names."""

    caption: str
    width: int
    height: int
    fps: float | None
    num_frames: int | None
    start: int
    end: int
    tubes: tuple[Tube, ...]
    used_labels: bool = False
    seconds: tuple[float, float] | None = None  # The span, where the frame rate may vary.
    moments: tuple[tuple[float, ...], ...] = ()  # RGTR's ranked starts, ends and scores.


def read_groundings(path: storage.Path) -> dict[str, Grounding]:
    """Reads a file of annotations or predictions, keyed by the video's file name."""
    records = storage.read_json(path)
    if not isinstance(records, dict):
        raise UserError(f"{path} must hold one JSON object that maps video names to records.")
    groundings = {}
    for key, record in records.items():
        with within(f"{path}, video {key!r}"):
            groundings[key] = _parse_record(record)
    return groundings


def write_groundings(path: storage.Path, groundings: Mapping[str, Grounding]) -> None:
    records = {key: to_record(grounding) for key, grounding in groundings.items()}
    storage.write_json(path, records, indent=None)


def to_record(grounding: Grounding) -> dict[str, Any]:
    fps, seconds = grounding.fps, grounding.seconds
    if fps and not seconds:
        seconds = grounding.start / fps, grounding.end / fps
    return {
        "format_version": FORMAT_VERSION,
        "width": grounding.width,
        "height": grounding.height,
        "img_num": grounding.num_frames,
        "fps": fps,
        "st_frame": grounding.start + 1,
        "end_frame": grounding.end,
        "st_time": seconds and round(seconds[0], 3),
        "ed_time": seconds and round(seconds[1], 3),
        "caption": grounding.caption,
        **({"used_labels": True} if grounding.used_labels else {}),
        **({"moments": grounding.moments} if grounding.moments else {}),
        "bbox": [_tube_record(tube) for tube in grounding.tubes],
    }


def _tube_record(tube: Tube) -> dict[str, Any]:
    extras = {"category": tube.category, "phrase": tube.phrase, "score": tube.score}
    return {
        "position_id": tube.position_id,
        **{name: value for name, value in extras.items() if value is not None},
        "temp": [tube.start, tube.end],
        "bbox": tube.boxes_xyxy.astype(np.float64).round(2).tolist(),
    }


def _parse_record(record: Any) -> Grounding:
    caption = field(record, "caption", str)
    storage.check_version(record.get("format_version", 1), FORMAT_VERSION, "the record")
    tubes = []
    for index, item in enumerate(field(record, "bbox", list)):
        with within(f"object {index}"):
            tubes.append(_parse_tube(item))
    fps, count = record.get("fps"), record.get("img_num")
    return Grounding(
        caption=caption,
        width=whole(field(record, "width"), "width", minimum=1),
        height=whole(field(record, "height"), "height", minimum=1),
        fps=None if fps is None else number(fps, "fps"),
        num_frames=None if count is None else whole(count, "img_num"),
        start=max(whole(field(record, "st_frame"), "st_frame") - 1, 0),
        end=whole(field(record, "end_frame"), "end_frame"),
        tubes=tuple(tubes),
        used_labels=record.get("used_labels") is True,
    )


def _parse_tube(item: Any) -> Tube:
    temp = field(item, "temp", list)
    if len(temp) != 2:
        raise UserError(f"'temp' must be [first frame, last frame + 1], not {temp!r:.60}.")
    start, end = (whole(value, "temp") for value in temp)
    rows = field(item, "bbox", list)
    if len(rows) != end - start:
        raise UserError(f"'temp' {temp} covers {end - start} frames but has {len(rows)} boxes.")
    boxes = table(rows, 4, "every box must be four finite numbers: x1, y1, x2, y2.")
    category, phrase = (
        None if item.get(name) is None else str(item[name]) for name in ("category", "phrase")
    )
    return Tube(
        position_id=whole(field(item, "position_id"), "position_id"),
        start=start,
        boxes_xyxy=boxes,
        category=category,
        phrase=phrase,
        score=None if item.get("score") is None else number(item["score"], "score", -math.inf),
    )
