"""Annotations and predictions for moment retrieval: QVHighlights, Charades and TACoS."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from omnistvg_jax.core import fields, limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number, number_table, whole_number
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Grounding

FORMAT_VERSION = 1
_STA_LINE = re.compile(r"\s*(\S+)\s+(\S+)\s+(\S+?)\s*##(.*)")
# The published Len and Mom files restart their qids halfway, so we number their lines instead.
_RESTARTS_QIDS = re.compile(r"(train|test)_(len|mom)_80\.jsonl")
_ANSWER_FIELDS = ("pred_relevant_windows", "pred_saliency_scores")
_FIELDS = ("relevant_windows", "relevant_clip_ids", "saliency_scores", *_ANSWER_FIELDS)
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Query:
    """One sentence about one video, with its ground truth if the file has it."""

    qid: int | str
    sentence: str
    vid: str
    duration: float
    windows: np.ndarray  # [N, 2] seconds; none if unlabelled.
    clip_ids: np.ndarray | None = None  # [C] the clips that have saliency ratings
    ratings: np.ndarray | None = None  # [C, annotators]
    exceeds_duration: bool = False  # Whether a window, as given, ended after the video.
    warnings: tuple[str, ...] = ()  # The faults that the reader corrected or ignored.


def is_json_lines(path: storage.Path) -> bool:
    return _suffix(path) == "jsonl"


def holds_queries(path: storage.Path) -> bool:
    """Returns whether a file holds moment queries rather than tubes. Both may end in .json."""
    if _suffix(path) != "json":
        return _suffix(path) in ("jsonl", "txt")
    _, first = next(annotations.iter_raw_records(path), (None, None))
    return isinstance(first, dict) and "sentences" in first and "caption" not in first


def read_queries(path: storage.Path) -> dict[str, Query]:
    """Returns the queries by their ids as text, or refuses the first that is malformed."""
    return _without_errors(*read_records(path))


def read_records(path: storage.Path) -> tuple[dict[str, Query], dict[str, str]]:
    """Returns the valid queries, and the error of each other one."""
    # Each reader yields a record's location, and the record as QVHighlights would write it.
    readers = {"jsonl": _json_lines, "txt": _sta_lines, "json": _by_video}
    if _suffix(path) not in readers:
        raise UserError(f"{path} must be a .jsonl, .json or .txt file of queries.")
    records = list(readers[_suffix(path)](path))
    for index, (_, record) in enumerate(records):
        if _RESTARTS_QIDS.match(path.name) and isinstance(record, dict):
            record["qid"] = index
    return _by_qid(records, _parse_query)


def read_answers(path: storage.Path) -> dict[str, Grounding]:
    return parse_answers(_json_lines(path))


def parse_queries(lines: Iterable[tuple[str, Any]]) -> dict[str, Query]:
    """Parses loaded JSON lines, each given with its location for error messages."""
    return _without_errors(*_by_qid(lines, _parse_query))


def parse_answers(lines: Iterable[tuple[str, Any]]) -> dict[str, Grounding]:
    return _without_errors(*_by_qid(lines, _parse_answer))


def read_videos(path: storage.Path) -> dict[str, str]:
    """Returns the video of each answer."""
    return _without_errors(*_by_qid(_json_lines(path), lambda record: str(field(record, "vid"))))


def _parse_query(record: Any) -> Query:
    duration = number(field(record, "duration"), "duration", minimum=0.001)
    if duration > limits.SECONDS:
        raise UserError(f"'duration' is {duration:g} s; the limit is {limits.SECONDS:,}.")
    warnings = fields.misspelling_warnings(record, _FIELDS)
    if typo := next((x for x in warnings if x.endswith("'relevant_windows'")), None):
        raise UserError(f"{typo}?")
    rows = field(record, "relevant_windows", list) if "relevant_windows" in record else []
    windows = number_table(rows, 2, "'relevant_windows' must be a list of [start, end] in seconds.")
    clip_ids = ratings = None
    if record.get("saliency_scores"):
        rows, ids = field(record, "saliency_scores", list), field(record, "relevant_clip_ids", list)
        ratings = number_table(rows, 3, "'saliency_scores' must hold three ratings for each clip.")
        clip_ids = np.array([whole_number(value, "relevant_clip_ids") for value in ids])
        if clip_ids.max(initial=0) > 100 * duration:
            raise UserError(f"the clip {clip_ids.max()} is beyond the video's {duration:g} s.")
        if len(clip_ids) != len(ratings):
            raise UserError(f"{len(ids)} 'relevant_clip_ids' have {len(rows)} 'saliency_scores'.")
    exceeds_duration = bool((windows[:, 1] > duration).any())
    if record.get("_cut"):  # The published JSON-lines versions of these data sets are cut too.
        windows[:, 1] = windows[:, 1].clip(max=duration)
    sentence, vid = field(record, "query", str), str(field(record, "vid"))
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    sentence = fields.clean_text(sentence, "query", warnings)
    if fields.leaves_folder(vid) or fields.leaves_folder(str(_qid(record))):
        warnings.append("its features are read from outside their folder")
    labels = windows, clip_ids, ratings, exceeds_duration
    return Query(_qid(record), sentence, vid, duration, *labels, tuple(warnings))


def _qid(record: Any) -> int | str:
    qid = field(record, "qid")
    return qid if type(qid) in (int, str) else whole_number(qid, "qid")


def write_answers(
    path: storage.Path, asked: Mapping[str, Query], found: Mapping[str, Grounding]
) -> None:
    """Writes predictions in the submission format of QVHighlights."""
    lines = []
    for key, answer in found.items():
        query, values = asked[key], (answer.moments.tolist(), answer.saliency.tolist())
        record = {"format_version": FORMAT_VERSION, "qid": query.qid, "query": query.sentence}
        record |= {"vid": query.vid, **dict(zip(_ANSWER_FIELDS, values, strict=True))}
        lines.append(json.dumps(record) + "\n")
    outputs.write(path, "".join(lines).encode())


def _by_qid(
    records: Iterable[tuple[str, Any]], parse: Callable[[Any], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """Returns the parsed records and the errors by qid, or by location if the qid is unusable."""
    parsed: dict[str, T] = {}
    errors: dict[str, str] = {}
    for location, record in records:
        key = location.rpartition(", ")[2]
        try:
            if isinstance(record, UserError):  # The line could not be read.
                raise record
            if (qid := str(_qid(record))) in parsed or qid in errors:
                raise UserError(f"the qid {qid} is a duplicate; give each query its own.")
            key = qid
            parsed[key] = parse(record)
        except UserError as error:
            errors[key] = f"{location}: {error}"
    return parsed, errors


def _without_errors(parsed: dict[str, T], errors: dict[str, str]) -> dict[str, T]:
    if errors:
        raise UserError(next(iter(errors.values())))
    return parsed


def _parse_answer(record: dict[str, Any]) -> Grounding:
    storage.check_version(record.get("format_version", 1), FORMAT_VERSION, "the record")
    rows = field(record, "pred_relevant_windows", list)
    scores = field({"pred_saliency_scores": []} | record, "pred_saliency_scores", list)
    spans = number_table(rows, 3, "'pred_relevant_windows' must be a list of [start, end, score].")
    saliency = number_table(scores, 1, "'pred_saliency_scores' must be a list of numbers.")
    return Grounding(
        caption=str(record.get("query") or ""),
        video=str(record.get("vid") or "") or None,
        moments=spans,
        saliency=saliency[:, 0],
        warnings=tuple(fields.misspelling_warnings(record, _ANSWER_FIELDS)),
    )


def _suffix(path: storage.Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def _lines(path: storage.Path) -> Iterator[tuple[str, str]]:
    for count, line in enumerate(re.split(r"\r\n?|\n", storage.read_text(path)), 1):
        if line.strip():
            yield f"{path}, line {count}", line


def _json_lines(path: storage.Path) -> Iterator[tuple[str, Any]]:
    for location, line in _lines(path):
        try:
            yield location, storage.parse_json(line, "it")
        except UserError as error:
            yield location, error


def companion_files(path: storage.Path) -> list[storage.Path]:
    """Returns the other files that reading this one needs: the durations of Charades-STA."""
    if _suffix(path) != "txt":
        return []
    for name in ("charades.json", "charades.json.gz"):
        if (path.parent / name).is_file():
            return [path.parent / name]
    raise UserError(f"{path} needs charades.json beside it, for the videos' durations.")


def _sta_lines(path: storage.Path) -> Iterator[tuple[str, Any]]:
    """Reads Charades-STA."""
    videos = storage.read_object(companion_files(path)[0])
    for qid, (location, line) in enumerate(_lines(path)):
        if not (match := _STA_LINE.fullmatch(line)):
            yield location, UserError("expected 'VIDEO START END##sentence'.")
        elif not isinstance(video := videos.get(match[1]), dict):
            yield location, UserError(f"charades.json has no duration for the video {match[1]!r}.")
        else:
            vid, start, end, sentence = match.groups()
            yield location, _record(qid, sentence, vid, video.get("duration"), [start, end])


def _by_video(path: storage.Path) -> Iterator[tuple[str, Any]]:
    """Reads Charades-CD, whose times are seconds, and TACoS, whose times are frames."""
    videos = storage.read_json(path)
    if not isinstance(videos, dict):
        raise UserError(f"{path} must map each video to its 'sentences' and 'timestamps'.")
    for name, video in videos.items():
        with error_context(location := f"{path}, video {name!r}"):
            sentences, times = field(video, "sentences", list), field(video, "timestamps", list)
            if len(sentences) != len(times):
                raise UserError(f"{len(sentences)} sentences have {len(times)} timestamps.")
            rate, length = 1.0, video.get("video_duration")
            if length is None:
                rate, length = number(field(video, "fps"), "fps", 0.001), field(video, "num_frames")
            duration = number(length, "duration") / rate
            windows = number_table(times, 2, "'timestamps' must be a list of [start, end].") / rate
        vid = name.removesuffix(".avi")
        for index, sentence in enumerate(sentences):
            yield (
                location,
                _record(f"{vid}_{index}", sentence, vid, duration, windows[index].tolist()),
            )


def _record(qid: int | str, sentence: Any, vid: str, duration: Any, window: list[Any]) -> Any:
    record = {"qid": qid, "query": sentence, "vid": vid, "duration": duration}
    return record | {"relevant_windows": [window], "_cut": True}
