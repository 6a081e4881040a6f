"""What grounding returns, and the files that it can be saved as."""

import base64
import dataclasses
import html
import io
import os
import pathlib

import numpy as np

from omnistvg_jax import annotations, mot, outputs
from omnistvg_jax.grounding import phrases, render
from omnistvg_jax.grounding.engine import Found
from omnistvg_jax.media.images import files_of
from omnistvg_jax.media.video import Video

_LONGEST_SHOWN = 60.0  # Seconds of video that a notebook is given.


@dataclasses.dataclass(frozen=True)
class Span:
    """Frames count from 0, and the end is excluded."""

    start_seconds: float
    end_seconds: float
    start_frame: int
    end_frame: int

    def __str__(self) -> str:
        return f"{self.start_seconds:.2f} to {self.end_seconds:.2f} s"


@dataclasses.dataclass(frozen=True, eq=False)
class TrackedObject:
    phrase: str
    position: int  # Of the word that names it, counted from 0.
    score: float
    span: Span
    boxes: np.ndarray = dataclasses.field(
        repr=False
    )  # x1, y1, x2, y2 pixels, a row for each frame.


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    sentence: str
    width: int  # As a player shows the video.
    height: int
    span: Span | None  # None if nothing was found.
    objects: tuple[TrackedObject, ...]
    moments: tuple[tuple[float, float, float], ...]  # RGTR's start, end and score, best first.
    notes: tuple[str, ...]
    _video: Video = dataclasses.field(repr=False)
    _grounding: annotations.Grounding = dataclasses.field(repr=False)
    _named: tuple[int, ...] = dataclasses.field(repr=False)  # The positions of the phrases.

    def __str__(self) -> str:
        lines = [f"Span: {self.span}" if self.span else "Nothing was found, so there are no tubes."]
        lines += [f"  {o.phrase}: {o.span}, score {o.score:.2f}" for o in self.objects]
        lines += [f"  {a:.2f} to {b:.2f} s, score {score:.2f}" for a, b, score in self.moments[:5]]
        return "\n".join([*lines, *self.notes])

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Writes a prediction in BOSTVG's format, keyed by the video's file name."""
        annotations.write_groundings(self._target(path), {self._video.path.name: self._grounding})

    def save_mot(self, path: str | os.PathLike[str]) -> None:
        """Writes MOTChallenge text or, for a name that ends in .zip, CVAT's archive of it."""
        mot.write(self._target(path), self._grounding, self._named)

    def save_video(self, path: str | os.PathLike[str]) -> None:
        """Writes an mp4 with the boxes, the sentence and a timeline, and without sound."""
        with outputs.writing(self._target(path)) as partial, partial.open("wb") as file:
            render.write(file, self._video, self._grounding, range(self._video.num_frames))

    def _target(self, path: str | os.PathLike[str]) -> pathlib.Path:
        outputs.check([target := pathlib.Path(path).expanduser()], files_of(self._video.path))
        return target

    def _repr_html_(self) -> str:
        video, clip = self._video, io.BytesIO()
        start = self.span.start_seconds - 2 if self.span else 0
        start = max(min(start, video.duration - _LONGEST_SHOWN), 0)
        first, last = video.frame_at(start + np.array([0, _LONGEST_SHOWN]))
        render.write(clip, video, self._grounding, range(first, last + 1))
        source = f"data:video/mp4;base64,{base64.b64encode(clip.getvalue()).decode()}"
        player = f'<video src="{source}" controls loop muted style="max-width: 100%"></video>'
        return f"{player}<pre>{html.escape(str(self))}</pre>"


def describe(video: Video, caption: str, found: Found, sentence: str) -> Result:
    def span(start: int, end: int) -> Span:
        return Span(float(video.times[start]), float(video.times[end]), int(start), int(end))

    tubes = tuple(sorted(found.tubes, key=lambda tube: tube.position_id))
    whole, size = span(found.start, found.end), (video.width, video.height)
    moments = () if found.answer is None else tuple(map(tuple, found.answer.windows.tolist()))
    grounding = annotations.Grounding(
        *(caption, *size, video.fps, video.num_frames, whole.start_frame, whole.end_frame, tubes),
        seconds=(whole.start_seconds, whole.end_seconds),
        moments=moments,
    )
    objects = tuple(
        TrackedObject(
            t.phrase or "", t.position_id, t.score or 0, span(t.start, t.end), t.boxes_xyxy
        )
        for t in tubes
    )
    named = tuple(phrase.position for phrase in phrases.find_phrases(sentence))
    shown = whole if found.end > found.start else None
    return Result(
        caption, *size, shown, objects, moments, tuple(found.notes), video, grounding, named
    )
