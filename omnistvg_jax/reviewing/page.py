"""Writes the page on which a reviewer accepts or rejects each event."""

import base64
import io
import pathlib
import urllib.parse
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.language import phrases
from omnistvg_jax.media import render
from omnistvg_jax.media.video import Video
from omnistvg_jax.report import clips, document
from omnistvg_jax.reviewing import events, results
from omnistvg_jax.reviewing.events import FrameEvent
from omnistvg_jax.reviewing.results import Event, Review

_THUMBNAIL_SIZE = 160, 120
_EMBEDDED_BYTES = 15_000_000  # Further events play from the clips beside the page.


class Page:
    """Collects the events as their videos are checked."""

    def __init__(self) -> None:
        self._rows: dict[Event, dict[str, Any]] = {}
        self._room = _EMBEDDED_BYTES

    def add(
        self, event: Event, found: FrameEvent, video: Video, all_: Sequence[FrameEvent]
    ) -> None:
        """`all_` holds every event of the video."""
        name, caption = pathlib.Path(event.video).as_posix(), phrases.strip_brackets(event.sentence)
        true, absent = events.annotations(video, name, found, all_, caption)
        span = found.frames.start, found.frames.stop
        identity = storage.digest([name, video.fingerprint, event.sentence, *span])
        copy = _embed(video, found, caption) if self._room > 0 else None
        self._room -= len(copy["mp4"]) if copy else 0
        file = event.clip and urllib.parse.quote(event.clip.name, errors="surrogateescape")
        self._rows[event] = {
            "id": identity,
            "key": f"{name} {event.times[0]} {identity[:6]}",
            **{key: getattr(event, key) for key in ("video", "sentence", "answer", "unsure")},
            "times": event.times,
            "seconds": [event.start_seconds, event.end_seconds],
            "chance": event.chance,
            "thumbnail": _thumbnail(video, found),
            "copy": copy,
            "file": file and f"{results.CLIPS_FOLDER}/{file}",
            "records": {
                "accepted": annotations.to_record(true),
                "rejected": annotations.to_record(absent),
            },
        }

    def write(self, review: Review, title: str, sentences: Sequence[str]) -> None:
        videos = [
            {"video": v.video, "skipped": v.skipped, "seconds": v.seconds} for v in review.videos
        ]
        rows = [self._rows[event] for event in review.events]
        content = {"events": rows, "videos": videos, "sentences": list(sentences)}
        page = document.render(
            "review.html", title=title, notes=[str(review)], review=review, content=content
        )
        outputs.write(review.page, page.encode(errors="replace"))


def _embed(video: Video, event: FrameEvent, caption: str) -> dict[str, Any]:
    """Returns a small copy of the event's clip, with its tubes."""
    copy = clips.embed(video.part(event.shown), video.fps)
    frames, size = np.add(copy["frames"], event.shown.start), [video.width, video.height] * 2

    def to_json(tube: Tube, label: str, colour: str) -> dict[str, Any]:
        boxes = [
            box.tolist() if box.any() else None for box in (tube.boxes_at(frames) / size).round(3)
        ]
        return {"label": label, "colour": colour, "boxes": boxes}

    tubes = []
    for found in (one.occurrence for one in event.findings):
        colours = render.word_colours(tube.position_id for tube in found.tubes)
        for tube, label in zip(found.tubes, render.tube_names(caption, found.tubes), strict=True):
            if tube.start < event.shown.stop:
                tubes.append(to_json(tube, label, colours[tube.position_id]))
    times = video.times[frames].round(3).tolist()
    return copy | {"tubes": tubes, "times": times, "first_frame": event.shown.start}


def _thumbnail(video: Video, event: FrameEvent) -> str:
    """Returns a JPEG of the middle of the best finding, with its boxes, in base 64."""
    found = event.best.occurrence
    frame = (found.start + found.end) // 2
    [image] = map(Image.fromarray, video.frames([frame], as_played=True))
    image.thumbnail(_THUMBNAIL_SIZE)
    colours = render.word_colours(tube.position_id for tube in found.tubes)
    for tube in (tube for tube in found.tubes if tube.shows(frame)):
        box = tube.boxes_xyxy[frame - tube.start] * image.width / video.width
        ImageDraw.Draw(image).rectangle(box.tolist(), outline=colours[tube.position_id], width=2)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
