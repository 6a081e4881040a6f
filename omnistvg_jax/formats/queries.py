"""Annotations and predictions of moments, in the formats of docs/moments.md."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from omnistvg_jax.core import fields, limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, number, number_table, whole_number
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Grounding

FORMAT_VERSION = 1
_STA_LINE = re.compile(r"\s*(\S+)\s+(\S+)\s+(\S+?)\s*##(.*)")
# The published Len and Mom files start their qids again halfway, so their lines are numbered anew.
_RESPLIT = re.compile(r"(train|test)_(len|mom)_80\.jsonl")
_ANSWER_FIELDS = ("pred_relevant_windows", "pred_saliency_scores")
_FIELDS = ("relevant_windows", "relevant_clip_ids", "saliency_scores", *_ANSWER_FIELDS)
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Query:
    qid: int | str
    sentence: str
    vid: str
    duration: float
    windows: np.ndarray  # [N, 2] seconds; none if unlabelled.
    clip_ids: np.ndarray | None = None  # [C]
    ratings: np.ndarray | None = None  # [C, annotators]
    exceeds_duration: bool = False
    mended: tuple[str, ...] = ()  # The kinds of fault that its reader put right or passed over.


def is_json_lines(path: storage.Path) -> bool:
    return _suffix(path) == "jsonl"


def holds_queries(path: storage.Path) -> bool:
    """Tells them from annotations of tubes, which share the ending .json."""
    if _suffix(path) != "json":
        return _suffix(path) in ("jsonl", "txt")
    _, first = next(annotations.iter_raw_records(path), (None, None))
    return isinstance(first, dict) and "sentences" in first and "caption" not in first


def read_queries(path: storage.Path) -> dict[str, Query]:
    """Returns the queries by their ids as text, or refuses the first that is malformed."""
    return _strictly(*read_records(path))


def read_records(path: storage.Path) -> tuple[dict[str, Query], dict[str, str]]:
    """Returns the queries that can be read, and the fault of each other one."""
    return _by_qid(_query_records(path), _parse_query)


def read_answers(path: storage.Path) -> dict[str, Grounding]:
    return _strictly(*_by_qid(_json_lines(path), _parse_answer))


def read_videos(path: storage.Path) -> dict[str, str]:
    """Returns the video of each answer."""
    return _strictly(*_by_qid(_json_lines(path), lambda record: str(field(record, "vid"))))


def _query_records(path: storage.Path) -> Iterator[tuple[str, Any]]:
    """Yields each query's place in the file, and its record as QVHighlights would write it."""
    readers = {"jsonl": _json_lines, "txt": _sta_lines, "json": _by_video}
    if _suffix(path) not in readers:
        raise UserError(f"{path} must be a .jsonl, .json or .txt file of queries.")
    records = readers[_suffix(path)](path)
    if _RESPLIT.match(path.name):
        return (
            (p, r | {"qid": n} if isinstance(r, dict) else r) for n, (p, r) in enumerate(records)
        )
    return records


def _parse_query(record: Any) -> Query:
    duration = number(field(record, "duration"), "duration", minimum=0.001)
    if duration > limits.SECONDS:
        raise UserError(f"'duration' is {duration:g} s; the limit is {limits.SECONDS:,}.")
    if slip := fields.misspelled_fields(record, _FIELDS).get("relevant_windows"):
        raise UserError(f"the field {slip!r} is not read; did you mean 'relevant_windows'?")
    listed = field(record, "relevant_windows", list) if "relevant_windows" in record else []
    windows = number_table(
        listed, 2, "'relevant_windows' must be a list of [start, end] in seconds."
    )
    clip_ids = ratings = None
    if record.get("saliency_scores"):
        rows, ids = field(record, "saliency_scores", list), field(record, "relevant_clip_ids", list)
        ratings = number_table(rows, 3, "'saliency_scores' must hold three ratings for each clip.")
        clip_ids = np.array([whole_number(value, "relevant_clip_ids") for value in ids])
        if clip_ids.max(initial=0) > 100 * duration:
            raise UserError(f"the clip {clip_ids.max()} is beyond the video's {duration:g} s.")
        if len(clip_ids) != len(ratings):
            raise UserError(f"{len(ids)} 'relevant_clip_ids' have {len(rows)} 'saliency_scores'.")
    overran = bool((windows[:, 1] > duration).any())
    if record.get("_cut"):  # As the JSON lines that the field makes of these files are.
        windows[:, 1] = windows[:, 1].clip(max=duration)
    sentence, vid = field(record, "query", str), str(field(record, "vid"))
    limits.check(len(sentence), limits.SENTENCE_CHARACTERS, "The sentence has {} characters")
    mended = fields.misspelling_warnings(record, _FIELDS)
    sentence = fields.clean_text(sentence, "query", mended)
    if fields.leaves_folder(vid) or fields.leaves_folder(str(_qid(record))):
        mended.append("its features are read from outside their folder")
    labels = windows, clip_ids, ratings, overran
    return Query(_qid(record), sentence, vid, duration, *labels, tuple(mended))


def _qid(record: Any) -> int | str:
    qid = field(record, "qid")
    return qid if type(qid) in (int, str) else whole_number(qid, "qid")


def write_answers(
    path: storage.Path, asked: Mapping[str, Query], found: Mapping[str, Grounding]
) -> None:
    def line(query: Query, answer: Grounding) -> str:
        about = {"format_version": FORMAT_VERSION, "qid": query.qid, "query": query.sentence}
        values = zip(
            _ANSWER_FIELDS, (answer.moments.tolist(), answer.saliency.tolist()), strict=True
        )
        return json.dumps(about | {"vid": query.vid} | dict(values)) + "\n"

    outputs.write(path, "".join(line(asked[key], found[key]) for key in found).encode())


def _by_qid(
    records: Iterator[tuple[str, Any]], parse: Callable[[Any], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """A record with no qid of its own goes by its place. One that is an error is a bad line."""
    parsed: dict[str, T] = {}
    faults: dict[str, str] = {}
    for place, record in records:
        key = place.rpartition(", ")[2]
        try:
            if isinstance(record, UserError):
                raise record
            if (qid := str(_qid(record))) in parsed or qid in faults:
                raise UserError(f"the qid {qid} is a duplicate; give each query its own.")
            key = qid
            parsed[key] = parse(record)
        except UserError as error:
            faults[key] = f"{place}: {error}"
    return parsed, faults


def _strictly(parsed: dict[str, T], faults: dict[str, str]) -> dict[str, T]:
    if faults:
        raise UserError(next(iter(faults.values())))
    return parsed


def _parse_answer(record: dict[str, Any]) -> Grounding:
    storage.check_version(record.get("format_version", 1), FORMAT_VERSION, "the record")
    windows = field(record, "pred_relevant_windows", list)
    saliency = field({"pred_saliency_scores": []} | record, "pred_saliency_scores", list)
    return Grounding(
        caption=str(record.get("query") or ""),
        video=str(record.get("vid") or "") or None,
        moments=number_table(
            windows, 3, "'pred_relevant_windows' must be a list of [start, end, score]."
        ),
        saliency=number_table(saliency, 1, "'pred_saliency_scores' must be a list of numbers.")[
            :, 0
        ],
        mended=tuple(fields.misspelling_warnings(record, _ANSWER_FIELDS)),
    )


def _suffix(path: storage.Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def _lines(path: storage.Path) -> Iterator[tuple[str, str]]:
    for count, line in enumerate(re.split(r"\r\n?|\n", storage.read_text(path)), 1):
        if line.strip():
            yield f"{path}, line {count}", line


def _json_lines(path: storage.Path) -> Iterator[tuple[str, Any]]:
    for place, line in _lines(path):
        try:
            yield place, storage.parse_json(line, "it")
        except UserError as error:
            yield place, error


def companion_files(path: storage.Path) -> list[storage.Path]:
    """Returns the other files that reading this one needs: the durations of Charades-STA."""
    if _suffix(path) != "txt":
        return []
    for name in ("charades.json", "charades.json.gz"):
        if (path.parent / name).is_file():
            return [path.parent / name]
    raise UserError(f"{path} needs charades.json beside it, for the videos' durations.")


def _sta_lines(path: storage.Path) -> Iterator[tuple[str, Any]]:
    """Charades-STA."""
    videos = storage.read_object(companion_files(path)[0])
    for qid, (place, line) in enumerate(_lines(path)):
        if not (match := _STA_LINE.fullmatch(line)):
            yield place, UserError("expected 'VIDEO START END##sentence'.")
        elif not isinstance(video := videos.get(match[1]), dict):
            yield place, UserError(f"charades.json has no duration for the video {match[1]!r}.")
        else:
            window = [match[2], match[3]]
            yield place, _record(qid, match[4], match[1], video.get("duration"), window)


def _by_video(path: storage.Path) -> Iterator[tuple[str, Any]]:
    """Charades-CD, whose times are seconds, and TACoS, whose times are frames."""
    videos = storage.read_json(path)
    if not isinstance(videos, dict):
        raise UserError(f"{path} must map each video to its 'sentences' and 'timestamps'.")
    for name, video in videos.items():
        with error_context(place := f"{path}, video {name!r}"):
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
            yield place, _record(f"{vid}_{index}", sentence, vid, duration, windows[index].tolist())


def _record(qid: int | str, sentence: Any, vid: str, duration: Any, window: list[Any]) -> Any:
    about = {"qid": qid, "query": sentence, "vid": vid, "duration": duration}
    return about | {"relevant_windows": [window], "_cut": True}
