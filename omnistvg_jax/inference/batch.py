"""Grounds every record of an annotation file, and goes on from where an earlier try stopped."""

import dataclasses
import logging
import pathlib
from typing import Any

from omnistvg_jax.core import outputs, progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import within
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media import video

_log = logging.getLogger(__name__)


def read_requests(path: pathlib.Path) -> dict[str, Grounding]:
    records, requests = storage.read_json(path), {}
    if not isinstance(records, dict) or not records:
        raise UserError(f'{path} must map video names to {{"caption": ...}}.')
    for key, record in records.items():
        with within(f"{path}, video {key!r}"):
            requests[key] = annotations.parse_request(key, record)
        for fault in requests[key].mended:
            _log.warning("%s, video %r: %s.", path, key, fault)
    return requests


def ground_all(
    runner: Runner,
    requests: dict[str, Grounding],
    videos: pathlib.Path,
    output: pathlib.Path,
    image_fps: float,
) -> dict[str, dict[str, Any]]:
    """Writes the records, also when stopped, and returns them."""
    journal, engine = Journal.beside(output), storage.digest(runner.identity())

    def work(key: str) -> object:
        source = video.stamp(videos / (requests[key].video or key))
        return [engine, key, annotations.to_record(requests[key]), source, image_fps]

    def ground(key: str, request: Grounding) -> Grounding:
        reading = {"image_fps": image_fps, "count": request.file_frames, "segment": request.segment}
        _, found = runner.on_video(videos / (request.video or key), request.caption, **reading)
        return dataclasses.replace(found, video=request.video, segment=request.segment)

    done = {key: kept for key in requests if (kept := journal.get(work(key)))}
    if resumed := len(done):
        _log.info("Going on after the %d of %d records that are finished.", resumed, len(requests))
    waiting = [key for key in requests if key not in done]
    try:
        for key in progress.bar(
            waiting, "Grounding", unit="video", initial=resumed, total=len(requests)
        ):
            try:
                name, done[key] = work(key), annotations.to_record(ground(key, requests[key]))
            except UserError as error:
                _log.warning("%s", error)
            else:
                journal.add(name, done[key])
    finally:
        records = {key: done[key] for key in requests if key in done}
        if records:
            if not resumed and len(records) < len(requests) and output.exists():
                outputs.keep(output)  # Part of one job does not replace the whole of another.
            outputs.write(output, annotations.join_records(records.items()))
    if len(records) == len(requests):
        journal.finish()
    return records
