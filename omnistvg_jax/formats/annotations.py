"""BOSTVG's JSON format, which holds both annotations and predictions (docs/data.md)."""

import contextlib
import dataclasses
import json
import math
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import fields, json_stream, limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number, number_table, whole_number
from omnistvg_jax.formats.grounding import (
    Annotation,
    Event,
    FrameOccurrence,
    Grounding,
    Request,
    Tube,
)

FORMAT_VERSION = 1
PREPARED_LABELS_FILE = "_groundings.json"  # A copy of the valid records, beside prepared data.
_OPTIONAL = ("used_labels", "video", "segment", "sentence_type")
_SPAN = ("st_frame", "end_frame", "st_time", "ed_time")
_FIELDS = (
    *_OPTIONAL,
    "moments",
    "other_occurrences",
    "unsure",
    "caption",
    "img_num",
    "fps",
    *_SPAN,
)
_TUBE_FIELDS = ("position_id", "category", "phrase", "score")
RawRecords = Iterable[tuple[str, Any]]  # Each record's key, with its loaded JSON.


@dataclasses.dataclass
class Records:
    """A file's records by key: the annotation of each valid one, and the errors of the others."""

    annotations: dict[str, Annotation] = dataclasses.field(default_factory=dict)
    faults: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def collecting(self, key: str) -> Iterator[None]:
        """Adds a `UserError` in the block to that record's errors, instead of raising it."""
        try:
            yield
        except UserError as error:
            self.faults.setdefault(key, []).append(str(error))


def is_absent(event: Event) -> bool:
    """Tells whether a label or a prediction says that its sentence is not true of the video."""
    return event.start == event.end and not event.tubes and bool(event.caption.strip())


def read_records(
    path: storage.Path, parse: Callable[[str, Any, Records], Annotation] | None = None
) -> Records:
    """Reads every record with `parse`, by default as BOSTVG, and collects their errors."""
    return parse_records(iter_raw_records(path), parse)


def parse_records(
    items: RawRecords, parse: Callable[[str, Any, Records], Annotation] | None = None
) -> Records:
    records, parse = Records(), parse or _parse_record
    for key, record in items:
        if records.annotations.pop(key, None) or key in records.faults:
            records.faults[key] = ["The key is a duplicate: it appears more than once. Keep one."]
            continue
        with records.collecting(key):
            annotation = parse(key, record, records)
            if key not in records.faults:
                records.annotations[key] = annotation
    return records


def iter_raw_records(path: storage.Path) -> Iterator[tuple[str, Any]]:
    return json_stream.members(path, "video names to records")


def read_predictions(path: storage.Path) -> dict[str, Grounding]:
    """Reads a file of predictions, which has the format of annotations."""
    return parse_predictions(iter_raw_records(path), path)


def parse_predictions(items: RawRecords, where: object) -> dict[str, Grounding]:
    used_labels = {}

    def parse(key: str, record: Any, records: Records) -> Annotation:
        annotation = _parse_record(key, record, records)
        used_labels[key] = record.get("used_labels") is True
        return annotation

    return {
        key: Grounding.from_event(x, used_labels=used_labels[key])
        for key, x in _without_faults(where, parse_records(items, parse)).items()
    }


def read_annotations(path: storage.Path) -> dict[str, Annotation]:
    """Reads a file of annotations, or refuses its first invalid record."""
    return parse_annotations(iter_raw_records(path), path)


def parse_annotations(items: RawRecords, where: object) -> dict[str, Annotation]:
    return _without_faults(where, parse_records(items))


def _without_faults(where: object, records: Records) -> dict[str, Annotation]:
    for key, faults in records.faults.items():
        raise UserError(f"{where}, video {key!r}: {faults[0]}")
    return records.annotations


def write_events(path: storage.Path, events: Mapping[str, Event]) -> None:
    with outputs.writing(path) as partial:
        dump(partial, events)


def write_splits(folder: pathlib.Path, splits: Mapping[str, Mapping[str, Event]]) -> None:
    """Writes a data set's `annos/`. No file appears until all of them are complete."""
    with contextlib.ExitStack() as stack:
        for split, events in splits.items():
            writing = outputs.writing(folder / "annos" / f"{split}.json", remember=False)
            dump(stack.enter_context(writing), events)


def check_no_dataset_or_model(folder: pathlib.Path) -> None:
    if any(folder.glob("annos/[!.]*")) or any(folder.glob("[!.]*.jsonl*")):
        raise UserError(f"{folder} already holds annotations; choose another folder.")
    if (folder / "assets.json").exists() or any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} holds a model; choose another folder.")


def dump(path: pathlib.Path, events: Mapping[str, Event]) -> None:
    dump_records(path, ((key, to_record(event)) for key, event in events.items()))


def dump_records(path: pathlib.Path, records: Iterable[tuple[str, dict[str, Any]]]) -> None:
    with path.open("w", newline="") as file:
        file.write("{")
        for index, (key, record) in enumerate(records):  # One record on each line.
            file.write((",\n" if index else "") + f"{json.dumps(key)}: {json.dumps(record)}")
        file.write("}\n")


def to_record(event: Event) -> dict[str, Any]:
    """Returns the JSON record. Its `st_frame` counts from 1, and its `temp` from 0."""
    prediction = event if isinstance(event, Grounding) else Grounding()
    moments, others = prediction.moments.tolist(), prediction.occurrences[1:]
    others_records = [
        _span_record(one, one.seconds, event.fps)
        | {"score": round(one.score, 4), "bbox": list(map(_tube_record, one.tubes))}
        | _doubt_record([one])
        for one in others
    ]
    return {
        "format_version": FORMAT_VERSION,
        "width": event.width,
        "height": event.height,
        "img_num": event.num_frames,
        "fps": event.fps,
        **_span_record(event, prediction.seconds, event.fps),
        "caption": event.caption,
        **{name: value for name in _OPTIONAL if (value := getattr(event, name, None))},
        **_doubt_record(prediction.occurrences[:1]),
        **({"moments": moments} if moments else {}),
        "bbox": list(map(_tube_record, event.tubes)),
        **({"other_occurrences": others_records} if others and not moments else {}),
    }


def _doubt_record(occurrences: Sequence[FrameOccurrence]) -> dict[str, Any]:
    return {"unsure": occurrences[0].doubt} if occurrences and occurrences[0].doubt else {}


def _span_record(
    span: Event | FrameOccurrence, seconds: tuple[float, float] | None, fps: float | None
) -> dict[str, Any]:
    if fps and not seconds:
        seconds = span.start / fps, span.end / fps
    return {
        "st_frame": span.start + 1,
        "end_frame": span.end,
        "st_time": seconds and round(seconds[0], 3),
        "ed_time": seconds and round(seconds[1], 3),
    }


def _tube_record(tube: Tube) -> dict[str, Any]:
    extras = {"category": tube.category, "phrase": tube.phrase, "score": tube.score}
    return {
        "position_id": tube.position_id,
        **{name: value for name, value in extras.items() if value is not None},
        "temp": [tube.start, tube.end],
        "bbox": np.asarray(tube.boxes_xyxy, np.float64).round(2).tolist(),
    }


def parse_request(key: str, record: Any) -> Request:
    """Reads the fields of a record that inference may see, which are all but the labels."""
    warnings: list[str] = []
    caption = fields.clean_text(field(record, "caption", str), "caption", warnings)
    video = field(record, "video", str) if record.get("video") else None
    segment = _range(record, "segment") if record.get("segment") else None
    if segment and segment[1] <= segment[0]:
        raise UserError(f"'segment' {list(segment)} must end after it starts.")
    if fields.leaves_folder(video or key):
        warnings.append("the video is read from outside the data set's folder of videos")
    count = _num_frames(record)
    warnings += fields.misspelling_warnings(record, _FIELDS)
    file_frames = None if segment else count
    return Request(
        caption, video=video, segment=segment, file_frames=file_frames, warnings=tuple(warnings)
    )


def _num_frames(record: Any) -> int | None:
    return None if record.get("img_num") is None else whole_number(record["img_num"], "img_num")


def _parse_record(key: str, record: Any, records: Records) -> Annotation:
    request = parse_request(key, record)
    caption, warnings = request.caption, list(request.warnings)
    storage.check_version(record.get("format_version", 1), FORMAT_VERSION, "the record")
    tubes, items = [], field(record, "bbox", list)
    limits.check(len(caption), limits.SENTENCE_CHARACTERS, "The caption has {} characters")
    limits.check(len(items), limits.OBJECTS, "There are too many objects, {}")
    for index, item in enumerate(items):
        with records.collecting(key), error_context(f"object {index}"):
            tubes.append(_parse_tube(item))
            warnings += fields.misspelling_warnings(item, _TUBE_FIELDS)
    fps, first = record.get("fps"), whole_number(field(record, "st_frame"), "st_frame")
    if not first:
        warnings.append("'st_frame' 0 was read as 1, the first frame")
    sentence_type = field(record, "sentence_type", str) if record.get("sentence_type") else ""
    return Annotation(
        caption,
        video=request.video,
        segment=request.segment,
        num_frames=_num_frames(record),
        width=whole_number(field(record, "width"), "width", minimum=1),
        height=whole_number(field(record, "height"), "height", minimum=1),
        fps=None if fps is None else number(fps, "fps"),
        start=max(first - 1, 0),
        end=whole_number(field(record, "end_frame"), "end_frame"),
        tubes=tuple(tubes),
        sentence_type=fields.clean_text(sentence_type, "sentence_type", warnings) or None,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _range(record: Any, name: str) -> tuple[int, int]:
    if len(ends := field(record, name, list)) != 2:
        raise UserError(f"{name!r} must be [first frame, last frame + 1], not {ends!r:.60}.")
    return whole_number(ends[0], name), whole_number(ends[1], name)


def _parse_tube(item: Any) -> Tube:
    start, end = _range(item, "temp")
    rows = field(item, "bbox", list)
    if len(rows) != end - start:
        problem = f"'temp' {[start, end]} covers {end - start} frames but has {len(rows)} boxes"
        raise UserError(f"{problem}. Give one box for each frame.")
    return Tube(
        boxes_xyxy=number_table(rows, 4, "every box must be four finite numbers: x1, y1, x2, y2."),
        position_id=whole_number(field(item, "position_id"), "position_id"),
        start=start,
        category=None if item.get("category") is None else str(item["category"]),
        phrase=None if item.get("phrase") is None else str(item["phrase"]),
        score=None if item.get("score") is None else number(item["score"], "score", -math.inf),
    )
