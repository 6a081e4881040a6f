"""BOSTVG's JSON format, which holds both annotations and predictions (docs/data.md)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError

FORMAT_VERSION = 1
MAX_FRAMES = 10_000_000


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


def read_groundings(path: storage.Path) -> dict[str, Grounding]:
    """Reads a file of annotations or predictions, keyed by the video's file name."""
    records = storage.read_json(path)
    if not isinstance(records, dict):
        raise UserError(f"{path} must hold one JSON object that maps video names to records.")
    groundings = {}
    for key, record in records.items():
        try:
            groundings[key] = _parse_record(record)
        except UserError as error:
            raise UserError(f"{path}, video {key!r}: {error}") from error
    return groundings


def write_groundings(path: storage.Path, groundings: Mapping[str, Grounding]) -> None:
    records = {key: to_record(grounding) for key, grounding in groundings.items()}
    storage.write_json(path, records, indent=None)


def to_record(grounding: Grounding) -> dict[str, Any]:
    fps = grounding.fps
    return {
        "format_version": FORMAT_VERSION,
        "width": grounding.width,
        "height": grounding.height,
        "img_num": grounding.num_frames,
        "fps": fps,
        "st_frame": grounding.start + 1,
        "end_frame": grounding.end,
        "st_time": round(grounding.start / fps, 3) if fps else None,
        "ed_time": round(grounding.end / fps, 3) if fps else None,
        "caption": grounding.caption,
        **({"used_labels": True} if grounding.used_labels else {}),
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
    caption = _field(record, "caption", str)
    storage.check_version(record.get("format_version", 1), FORMAT_VERSION, "the record")
    tubes = []
    for index, item in enumerate(_field(record, "bbox", list)):
        try:
            tubes.append(_parse_tube(item))
        except UserError as error:
            raise UserError(f"object {index}: {error}") from error
    fps, count = record.get("fps"), record.get("img_num")
    return Grounding(
        caption=caption,
        width=_whole(_field(record, "width"), "width", minimum=1),
        height=_whole(_field(record, "height"), "height", minimum=1),
        fps=None if fps is None else _number(fps, "fps"),
        num_frames=None if count is None else _whole(count, "img_num"),
        start=max(_whole(_field(record, "st_frame"), "st_frame") - 1, 0),
        end=_whole(_field(record, "end_frame"), "end_frame"),
        tubes=tuple(tubes),
        used_labels=record.get("used_labels") is True,
    )


def _parse_tube(item: Any) -> Tube:
    temp = _field(item, "temp", list)
    if len(temp) != 2:
        raise UserError(f"'temp' must be [first frame, last frame + 1], not {temp!r:.60}.")
    start, end = (_whole(value, "temp") for value in temp)
    rows = _field(item, "bbox", list)
    if len(rows) != end - start:
        raise UserError(f"'temp' {temp} covers {end - start} frames but has {len(rows)} boxes.")
    try:
        boxes = np.asarray_chkfinite(rows, np.float64).reshape(len(rows), 4)
    except (TypeError, ValueError) as error:
        raise UserError("every box must be four finite numbers: x1, y1, x2, y2.") from error
    category, phrase = (
        None if item.get(name) is None else str(item[name]) for name in ("category", "phrase")
    )
    return Tube(
        position_id=_whole(_field(item, "position_id"), "position_id"),
        start=start,
        boxes_xyxy=boxes,
        category=category,
        phrase=phrase,
        score=None if item.get("score") is None else _number(item["score"], "score", -math.inf),
    )


def _field(record: Any, name: str, kind: type = object) -> Any:
    if not isinstance(record, dict):
        raise UserError(f"expected a JSON object, not {record!r:.60}.")
    if name not in record:
        raise UserError(f"{name!r} is missing.")
    if not isinstance(record[name], kind):
        raise UserError(f"{name!r} must be a {kind.__name__}, not {record[name]!r:.60}.")
    return record[name]


def _number(value: Any, name: str, minimum: float = 0) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise UserError(f"{name!r} must be a number, not {value!r:.60}.")
    if number < minimum:
        raise UserError(f"{name!r} must be at least {minimum}, not {value!r}.")
    return number


def _whole(value: Any, name: str, minimum: int = 0) -> int:
    number = _number(value, name, minimum)
    if not number.is_integer() or number > MAX_FRAMES:
        raise UserError(f"{name!r} must be a whole number up to {MAX_FRAMES:,}, not {value!r}.")
    return int(number)
