"""Grounds every record of an annotation file, and goes on from where an earlier try stopped."""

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

Record = dict[str, Any]
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class AnnotationJob:
    """Captions that are to be answered in BOSTVG's format."""

    requests: dict[str, Request]
    inputs: list[Any]  # The files that they were read from.
    videos: pathlib.Path
    output: pathlib.Path

    def video(self, key: str) -> pathlib.Path:
        return self.videos / storage.name_on_disk(self.videos, self.requests[key].video or key)

    def record(self, key: str, video: Video, found: Grounding) -> Record:
        request = self.requests[key]
        placed = dataclasses.replace(found, video=request.video, segment=request.segment)
        return annotations.to_record(placed)

    def is_empty(self, record: Record) -> bool:
        return record["end_frame"] < record["st_frame"]

    def write(self, records: dict[str, Record]) -> None:
        with outputs.writing(self.output) as partial:
            annotations.dump_records(partial, records.items())


@dataclasses.dataclass(frozen=True)
class _MomentJob(AnnotationJob):
    """Queries that are to be answered with ranked moments."""

    asked: dict[str, queries.Query]

    def record(self, key: str, video: Video, found: Grounding) -> Record:
        times = [[*video.times[[o.start, o.end]].round(3), o.score] for o in found.occurrences]
        moments = found.moments if len(found.moments) else np.array(times)
        return {"moments": moments.tolist(), "saliency": found.saliency.tolist()}

    def is_empty(self, record: Record) -> bool:
        return not record["moments"]

    def write(self, records: dict[str, Record]) -> None:
        found = {
            key: Grounding(moments=np.array(own["moments"]), saliency=np.array(own["saliency"]))
            for key, own in records.items()
        }
        queries.write_answers(self.output, self.asked, found)


def read(path: pathlib.Path, videos: pathlib.Path, output: pathlib.Path) -> AnnotationJob:
    if not queries.holds_queries(path):
        return AnnotationJob(_read_requests(path), [path], videos, output)
    if not queries.is_json_lines(output):
        raise UserError(f"{path} holds queries, so their moments need a name ending in .jsonl.")
    if not (asked := queries.read_queries(path)):
        raise UserError(f"{path} holds no query.")
    names = _file_names(videos, {query.vid for query in asked.values()})
    requests = {key: Request(q.sentence, video=names[q.vid]) for key, q in asked.items()}
    return _MomentJob(requests, [path, *queries.companion_files(path)], videos, output, asked)


def _file_names(videos: pathlib.Path, vids: set[str]) -> dict[str, str]:
    """A query names its video with or without the file's ending."""
    bare = {vid for vid in vids if not storage.exists(videos / vid)}
    names: dict[str, str] = {}
    for path in images.find_videos(videos) if bare else ():
        if path.stem in bare and names.setdefault(path.stem, path.name) != path.name:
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
        for fault in requests[key].mended:
            _log.warning("%s, video %r: %s.", path, key, fault)
    if not requests:
        raise UserError(f"{path} must map {expected}.")
    return requests


def ground_all(runner: Runner, job: AnnotationJob, image_fps: float) -> dict[str, Record]:
    """Writes the records, also when stopped, and returns them."""
    requests, output = job.requests, job.output
    journal, engine = Journal.beside(output), storage.digest(runner.identity())

    def work(key: str) -> object:
        asked = type(job).__name__, key, vars(requests[key])
        return [engine, *asked, video_fingerprint(job.video(key)), image_fps]

    def ground(key: str, request: Request) -> Record:
        path, count, segment = job.video(key), request.file_frames, request.segment
        found = runner.on_video(
            path, request.caption, image_fps=image_fps, count=count, segment=segment
        )
        return job.record(key, *found)

    done = {key: kept for key in requests if (kept := journal.get(work(key)))}
    if resumed := len(done):
        _log.info("Going on after the %d of %d records that are finished.", resumed, len(requests))
    # Sentences about one video come together, so that it is watched once.
    turns = {video: turn for turn, video in enumerate(dict.fromkeys(map(job.video, requests)))}
    waiting = sorted(
        (key for key in requests if key not in done), key=lambda key: turns[job.video(key)]
    )
    try:
        for key in progress.bar(
            waiting, "Grounding", unit="video", initial=resumed, total=len(requests)
        ):
            try:
                name, done[key] = work(key), ground(key, requests[key])
            except UserError as error:
                _log.warning("%s", error)
            else:
                journal.add(name, done[key])
    finally:
        records = {key: done[key] for key in requests if key in done}
        if records:
            if not resumed and len(records) < len(requests) and output.exists():
                outputs.back_up(output)  # Part of one job does not replace the whole of another.
            job.write(records)
    if len(records) == len(requests):
        journal.finish()
    return records
