"""Grounds every record of an annotation file, and resumes after an interruption."""

import dataclasses
import logging
import pathlib
from typing import Any

import numpy as np

from omnistvg_jax.core import json_stream, outputs, progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.formats.grounding import Grounding, Request
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media import images
from omnistvg_jax.media.video import Video, video_fingerprint

JsonRecord = dict[str, Any]
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class AnnotationJob:
    """Captions to ground, whose predictions are written in BOSTVG's format."""

    requests: dict[str, Request]
    input_files: list[Any]  # The files that the requests were read from.
    videos: pathlib.Path
    output: pathlib.Path

    def video_path(self, key: str) -> pathlib.Path:
        return self.videos / storage.name_on_disk(self.videos, self.requests[key].video or key)

    def to_record(self, key: str, video: Video, prediction: Grounding) -> JsonRecord:
        request = self.requests[key]
        prediction = dataclasses.replace(prediction, video=request.video, segment=request.segment)
        return annotations.to_record(prediction)

    def is_empty(self, record: JsonRecord) -> bool:
        return record["end_frame"] < record["st_frame"]

    def write(self, records: dict[str, JsonRecord]) -> None:
        with outputs.writing(self.output) as partial:
            annotations.dump_records(partial, records.items())


@dataclasses.dataclass(frozen=True)
class _MomentJob(AnnotationJob):
    """Moment retrieval queries, whose predictions are written in QVHighlights' format."""

    all_queries: dict[str, queries.Query]

    def to_record(self, key: str, video: Video, prediction: Grounding) -> JsonRecord:
        times = [[*video.times[[o.start, o.end]].round(3), o.score] for o in prediction.occurrences]
        moments = prediction.moments if len(prediction.moments) else np.array(times)
        return {"moments": moments.tolist(), "saliency": prediction.saliency.tolist()}

    def is_empty(self, record: JsonRecord) -> bool:
        return not record["moments"]

    def write(self, records: dict[str, JsonRecord]) -> None:
        predictions = {
            key: Grounding(moments=np.array(r["moments"]), saliency=np.array(r["saliency"]))
            for key, r in records.items()
        }
        queries.write_answers(self.output, self.all_queries, predictions)


def read_job(path: pathlib.Path, videos: pathlib.Path, output: pathlib.Path) -> AnnotationJob:
    if not queries.holds_queries(path):
        return AnnotationJob(_read_requests(path), [path], videos, output)
    if not queries.is_json_lines(output):
        raise UserError(f"{path} holds queries, so their moments need a name ending in .jsonl.")
    if not (all_queries := queries.read_queries(path)):
        raise UserError(f"{path} holds no query.")
    names = _file_names(videos, {query.vid for query in all_queries.values()})
    requests = {key: Request(q.sentence, video=names[q.vid]) for key, q in all_queries.items()}
    return _MomentJob(requests, [path, *queries.companion_files(path)], videos, output, all_queries)


def _file_names(videos: pathlib.Path, vids: set[str]) -> dict[str, str]:
    """Maps each video ID to its file name. A query may leave out the file's extension."""
    stems = {vid for vid in vids if not storage.exists(videos / vid)}
    names: dict[str, str] = {}
    for path in images.find_videos(videos) if stems else ():
        if path.stem in stems and names.setdefault(path.stem, path.name) != path.name:
            raise UserError(f"{videos} has both {names[path.stem]} and {path.name}; keep one.")
    return {vid: names.get(vid, vid) for vid in vids}


def _read_requests(path: pathlib.Path) -> dict[str, Request]:
    requests: dict[str, Request] = {}
    expected = 'video names to {"caption": ...}'
    for key, record in json_stream.members(path, expected):
        with error_context(f"{path}, video {key!r}"):
            if key in requests:
                raise UserError("it appears more than once; keep one.")
            requests[key] = annotations.parse_request(key, record)
        for warning in requests[key].warnings:
            _log.warning("%s, video %r: %s.", path, key, warning)
    if not requests:
        raise UserError(f"{path} must map {expected}.")
    return requests


def ground_all(runner: Runner, job: AnnotationJob, image_fps: float) -> dict[str, JsonRecord]:
    """Writes and returns the predictions. If interrupted, it writes those that are finished."""
    requests, output = job.requests, job.output
    journal, engine = Journal.beside(output), storage.digest(runner.identity())

    def journal_key(key: str) -> object:
        video = video_fingerprint(job.video_path(key))
        return [engine, type(job).__name__, key, vars(requests[key]), video, image_fps]

    def ground(key: str, request: Request) -> JsonRecord:
        path, count, segment = job.video_path(key), request.file_frames, request.segment
        video, prediction = runner.on_video(
            path, request.caption, image_fps=image_fps, count=count, segment=segment
        )
        return job.to_record(key, video, prediction)

    done = {key: record for key in requests if (record := journal.get(journal_key(key)))}
    if resumed := len(done):
        _log.info("Resuming: %d of %d records are already finished.", resumed, len(requests))
    # The sentences of one video are grounded together, so that the video is encoded only once.
    order = {path: n for n, path in enumerate(dict.fromkeys(map(job.video_path, requests)))}
    pending = sorted((k for k in requests if k not in done), key=lambda k: order[job.video_path(k)])
    bar = progress.bar(pending, "Grounding", unit="video", initial=resumed, total=len(requests))
    try:
        for key in bar:
            try:
                entry, done[key] = journal_key(key), ground(key, requests[key])
            except UserError as error:
                _log.warning("%s", error)
            else:
                journal.add(entry, done[key])
    finally:
        if records := {key: done[key] for key in requests if key in done}:
            if not resumed and len(records) < len(requests) and output.exists():
                outputs.back_up(output)  # A partial result must not replace a complete one.
            job.write(records)
    if len(records) == len(requests):
        journal.finish()
    return records
