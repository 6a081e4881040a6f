"""Grounds every record of an annotation file, and goes on from where an earlier try stopped."""

import contextlib
import dataclasses
import logging
import pathlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from omnistvg_jax import annotations, outputs, progress, storage
from omnistvg_jax.annotations import Request
from omnistvg_jax.errors import TerminatedError, UserError
from omnistvg_jax.fields import within
from omnistvg_jax.grounding.grounder import Grounder
from omnistvg_jax.journal import Journal
from omnistvg_jax.media import video

_log = logging.getLogger(__name__)


def read_requests(path: pathlib.Path) -> dict[str, Request]:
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
    grounder: Grounder,
    requests: dict[str, Request],
    videos: pathlib.Path,
    output: pathlib.Path,
    image_fps: float,
) -> tuple[dict[str, dict[str, Any]], str]:
    """Writes the records, also when stopped. Returns them, and the engine's note."""
    journal, engine = Journal.beside(output), storage.digest(grounder._engine.identity)

    def work(key: str) -> object:
        request = requests[key]
        source = video.stamp(videos / (request.video or key))
        return [engine, key, dataclasses.astuple(request), source, image_fps]

    done = {key: kept for key in requests if (kept := journal.get(work(key)))}
    if resumed := len(done):
        _log.info("Going on after the %d of %d records that are finished.", resumed, len(requests))
    waiting = [key for key in requests if key not in done]
    try:
        with _stopping_on_sigterm():
            shown = {"unit": "video", "initial": resumed, "total": len(requests)}
            for key in progress.bar(waiting, "Grounding", **shown):
                try:
                    name, answer = (
                        work(key),
                        _ground(grounder, key, requests[key], videos, image_fps),
                    )
                except UserError as error:
                    _log.warning("%s", error)
                else:
                    done[key] = answer
                    journal.add(name, answer)
    finally:
        records = {key: done[key][0] for key in requests if key in done}
        if records:
            if not resumed and len(records) < len(requests) and output.exists():
                outputs.keep(output)  # Part of one job does not replace the whole of another.
            outputs.write(output, annotations.join_records(records.items()))
    if len(records) == len(requests):
        journal.finish()
    return records, next((note for _, note in done.values()), "")


def _ground(
    grounder: Grounder, key: str, request: Request, videos: pathlib.Path, image_fps: float
) -> tuple[dict[str, Any], str]:
    path, count = videos / (request.video or key), None if request.segment else request.num_frames
    result = grounder._ground(path, request.caption, image_fps, count, request.segment)
    found = dataclasses.replace(result._grounding, video=request.video, segment=request.segment)
    return annotations.to_record(found), result.notes[0]


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TerminatedError("Stopped by SIGTERM. The same command goes on from here.")

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield
