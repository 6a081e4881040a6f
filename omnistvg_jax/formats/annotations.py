"""BOSTVG's JSON format, which holds both annotations and predictions (docs/data.md)."""

import contextlib
import dataclasses
import json
import math
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from omnistvg_jax.core import fields, json_stream, limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number, number_table, whole_number
from omnistvg_jax.formats.grounding import Grounding, Occurrence, Tube

FORMAT_VERSION = 1
PREPARED_LABELS_FILE = (
    "_groundings.json"  # Any data set's readable records, kept with its prepared data.
)
_OPTIONAL = ("used_labels", "video", "segment", "sentence_type")
_SPAN = ("st_frame", "end_frame", "st_time", "ed_time")
_FIELDS = (*_OPTIONAL, "moments", "other_occurrences", "caption", "img_num", "fps", *_SPAN)
_TUBE_FIELDS = ("position_id", "category", "phrase", "score")


@dataclasses.dataclass
class Records:
    """A file's records by their keys: those that can be read, and the faults of the others."""

    groundings: dict[str, Grounding] = dataclasses.field(default_factory=dict)
    faults: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def collecting(self, key: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.faults.setdefault(key, []).append(str(error))


def read_records(
    path: storage.Path, parse: Callable[[str, Any, Records], Grounding] | None = None
) -> Records:
    records = Records()
    for key, record in iter_raw_records(path):
        if records.groundings.pop(key, None) or key in records.faults:
            records.faults[key] = ["The key is a duplicate: it appears more than once. Keep one."]
            continue
        with records.collecting(key):
            grounding = (parse or _parse_record)(key, record, records)
            if key not in records.faults:
                records.groundings[key] = grounding
    return records


def iter_raw_records(path: storage.Path) -> Iterator[tuple[str, Any]]:
    return json_stream.members(path, "video names to records")


def read_groundings(path: storage.Path) -> dict[str, Grounding]:
    """Reads a file of annotations or predictions, or refuses its first faulty record."""
    records = read_records(path)
    for key, faults in records.faults.items():
        raise UserError(f"{path}, video {key!r}: {faults[0]}")
    return records.groundings


def write_groundings(path: storage.Path, groundings: Mapping[str, Grounding]) -> None:
    with outputs.writing(path) as partial:
        dump(partial, groundings)


def write_splits(folder: pathlib.Path, splits: Mapping[str, Mapping[str, Grounding]]) -> None:
    """Writes a data set's `annos/`. No file appears before all are whole."""
    with contextlib.ExitStack() as stack:
        for split, groundings in splits.items():
            writing = outputs.writing(folder / "annos" / f"{split}.json", remember=False)
            dump(stack.enter_context(writing), groundings)


def check_no_dataset_or_model(folder: pathlib.Path) -> None:
    if any(folder.glob("annos/[!.]*")) or any(folder.glob("[!.]*.jsonl*")):
        raise UserError(f"{folder} already holds annotations; choose another folder.")
    if (folder / "assets.json").exists() or any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} holds a model; choose another folder.")


def dump(path: pathlib.Path, groundings: Mapping[str, Grounding]) -> None:
    dump_records(path, ((key, to_record(grounding)) for key, grounding in groundings.items()))


def dump_records(path: pathlib.Path, records: Iterable[tuple[str, dict[str, Any]]]) -> None:
    with path.open("w", newline="") as file:
        file.write("{")
        for index, (key, record) in enumerate(records):
            file.write(",\n" * bool(index) + f"{json.dumps(key)}: {json.dumps(record)}")
        file.write("}\n")


def to_record(grounding: Grounding) -> dict[str, Any]:
    fps, seconds = grounding.fps, grounding.seconds
    if fps and not seconds:
        seconds = grounding.start / fps, grounding.end / fps
    others = [_occurrence_record(one, fps) for one in grounding.occurrences[1:]]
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
        **{name: getattr(grounding, name) for name in _OPTIONAL if getattr(grounding, name)},
        **({"moments": grounding.moments.tolist()} if len(grounding.moments) else {}),
        "bbox": [_tube_record(tube) for tube in grounding.tubes],
        **({"other_occurrences": others} if others and not len(grounding.moments) else {}),
    }


def _occurrence_record(one: Occurrence, fps: float | None) -> dict[str, Any]:
    seconds = one.seconds or (fps and (one.start / fps, one.end / fps))
    return {
        "st_frame": one.start + 1,
        "end_frame": one.end,
        "st_time": seconds and round(seconds[0], 3),
        "ed_time": seconds and round(seconds[1], 3),
        "score": round(one.score, 4),
        "bbox": [_tube_record(tube) for tube in one.tubes],
    }


def _tube_record(tube: Tube) -> dict[str, Any]:
    extras = {"category": tube.category, "phrase": tube.phrase, "score": tube.score}
    return {
        "position_id": tube.position_id,
        **{name: value for name, value in extras.items() if value is not None},
        "temp": [tube.start, tube.end],
        "bbox": tube.boxes_xyxy.astype(np.float64).round(2).tolist(),
    }


def parse_request(key: str, record: Any) -> Grounding:
    """Reads what a record asks for: all of it that is not a label."""
    mended: list[str] = []
    caption = fields.clean_text(field(record, "caption", str), "caption", mended)
    video = field(record, "video", str) if record.get("video") else None
    segment = _range(record, "segment") if record.get("segment") else None
    if segment and segment[1] <= segment[0]:
        raise UserError(f"'segment' {list(segment)} must end after it starts.")
    if fields.leaves_folder(video or key):
        mended.append("the video is read from outside the data set's folder of videos")
    count = None if record.get("img_num") is None else whole_number(record["img_num"], "img_num")
    mended += fields.misspelling_warnings(record, _FIELDS)
    return Grounding(caption, num_frames=count, video=video, segment=segment, mended=tuple(mended))


def _parse_record(key: str, record: Any, records: Records) -> Grounding:
    request = parse_request(key, record)
    caption, mended = request.caption, list(request.mended)
    storage.check_version(record.get("format_version", 1), FORMAT_VERSION, "the record")
    tubes, items = [], field(record, "bbox", list)
    limits.check(len(caption), limits.SENTENCE_CHARACTERS, "The caption has {} characters")
    limits.check(len(items), limits.OBJECTS, "There are too many objects, {}")
    for index, item in enumerate(items):
        with records.collecting(key), error_context(f"object {index}"):
            tubes.append(_parse_tube(item))
            mended += fields.misspelling_warnings(item, _TUBE_FIELDS)
    fps, first = record.get("fps"), whole_number(field(record, "st_frame"), "st_frame")
    if not first:
        mended.append("'st_frame' 0 was read as 1, the first frame")
    kind = field(record, "sentence_type", str) if record.get("sentence_type") else ""
    return dataclasses.replace(
        request,
        width=whole_number(field(record, "width"), "width", minimum=1),
        height=whole_number(field(record, "height"), "height", minimum=1),
        fps=None if fps is None else number(fps, "fps"),
        start=max(first - 1, 0),
        end=whole_number(field(record, "end_frame"), "end_frame"),
        tubes=tuple(tubes),
        used_labels=record.get("used_labels") is True,
        sentence_type=fields.clean_text(kind, "sentence_type", mended) or None,
        mended=tuple(dict.fromkeys(mended)),
    )


def _range(record: Any, name: str) -> tuple[int, int]:
    if len(ends := field(record, name, list)) != 2:
        raise UserError(f"{name!r} must be [first frame, last frame + 1], not {ends!r:.60}.")
    return whole_number(ends[0], name), whole_number(ends[1], name)


def _parse_tube(item: Any) -> Tube:
    start, end = _range(item, "temp")
    rows = field(item, "bbox", list)
    if len(rows) != end - start:
        raise UserError(
            f"'temp' {[start, end]} covers {end - start} frames but has {len(rows)} boxes. Give "
            "one box for each frame."
        )
    boxes = number_table(rows, 4, "every box must be four finite numbers: x1, y1, x2, y2.")
    category, phrase = (
        None if item.get(name) is None else str(item[name]) for name in ("category", "phrase")
    )
    return Tube(
        position_id=whole_number(field(item, "position_id"), "position_id"),
        start=start,
        boxes_xyxy=boxes,
        category=category,
        phrase=phrase,
        score=None if item.get("score") is None else number(item["score"], "score", -math.inf),
    )
