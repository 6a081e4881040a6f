"""What grounding returns, and the files that it can be saved as."""

import base64
import collections
import dataclasses
import html
import io
import itertools
import os
import pathlib

import numpy as np

from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations, box_table, coco, mot
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.inference import exports
from omnistvg_jax.language import phrases
from omnistvg_jax.media import cutting, images, render
from omnistvg_jax.media.video import Video

_LONGEST_SHOWN = 60.0  # Seconds of video that a notebook is given.
_LISTED = 5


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
    boxes: np.ndarray = dataclasses.field(repr=False)  # x1, y1, x2, y2 pixels for each frame.


@dataclasses.dataclass(frozen=True, eq=False)
class Occurrence:
    """One time that the event happens."""

    span: Span
    score: float
    objects: tuple[TrackedObject, ...]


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
    _grounding: Grounding = dataclasses.field(repr=False)
    _named: tuple[int, ...] = dataclasses.field(repr=False)  # The positions of the phrases.
    occurrences: tuple[Occurrence, ...] = ()  # Best first: `span` and `objects` are the first's.

    def __str__(self) -> str:
        lines = [f"Span: {self.span}" if self.span else "Nothing was found, so there are no tubes."]
        for name, o in zip(self._names(), self.objects, strict=True):
            lines.append(f"  {name}: {o.span}, score {o.score:.2f}")
        lines += [
            f"  {a:.2f} to {b:.2f} s, score {score:.2f}" for a, b, score in self.moments[:_LISTED]
        ]
        if not self.moments:
            lines += [f"Also: {o.span}, score {o.score:.2f}" for o in self.occurrences[1:_LISTED]]
            if (more := len(self.occurrences) - _LISTED) > 0:
                lines.append(f"And {more} less likely times.")
        return "\n".join([*lines, *self.notes])

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Writes a prediction in BOSTVG's format, keyed by the video's file name."""
        annotations.write_events(self._target(path), {self._video.path.name: self._grounding})

    def save_mot(self, path: str | os.PathLike[str]) -> None:
        """Writes MOTChallenge text or, for a name that ends in .zip, CVAT's archive of it."""
        mot.write(self._target(path), self._grounding, self._named)

    def save_video(self, path: str | os.PathLike[str]) -> None:
        """Writes an mp4 with the boxes, the sentence and a timeline, and without sound."""
        with outputs.writing(self._target(path)) as partial, partial.open("wb") as file:
            render.write(file, self._video, self._grounding, self._frames)

    def save_clip(self, path: str | os.PathLike[str]) -> list[pathlib.Path]:
        """Cuts each occurrence from the original, with its sound, and returns the files.

        The best gets the name given, such as fall.mp4, and the next ones fall.2.mp4 and so on.
        """
        if not self.span:
            raise UserError("Nothing was found, so there is no span to cut.")
        best, count = self._target(path), len(self.occurrences)
        later = (best.with_suffix(f".{rank}{best.suffix}") for rank in itertools.count(2))
        targets = [best, *map(self._target, itertools.islice(later, count - 1))]
        for one, target in zip(self.occurrences, targets, strict=True):
            self._cut(one, target)
        for stale in itertools.takewhile(pathlib.Path.is_file, later):
            outputs.remove_stale(stale, images.files_of(self._video.path))
        return targets

    def _cut(self, one: Occurrence, path: pathlib.Path) -> None:
        cutting.write(path, self._video, range(one.span.start_frame, one.span.end_frame))

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each box or, if the model gives none, for each moment."""
        rows = exports.rows(self._video.path.name, self._video, self._grounding)
        box_table.write(self._target(path), rows)

    def save_coco(self, folder: str | os.PathLike[str]) -> None:
        """Writes the sampled frames that have boxes, and their annotations in COCO's format."""
        images.check_outputs(
            coco.files(target := pathlib.Path(folder).expanduser()), [self._video.path]
        )
        coco.write(target, exports.frames(self._video, self._grounding))

    def _names(self, rank: int = 0) -> list[str]:
        """Returns an occurrence's phrases and, where they repeat, their labels in the video."""
        tubes = self._grounding.occurrences[rank].tubes if self.occurrences else ()
        totals = collections.Counter(tube.position_id for tube in tubes)
        return [
            (tube.phrase or "") + f" ({name})" * (totals[tube.position_id] > 1)
            for tube, name in zip(tubes, render.tube_names(self.sentence, tubes), strict=True)
        ]

    @property
    def _frames(self) -> range:
        return self._grounding.part or range(self._video.num_frames)

    def _target(self, path: str | os.PathLike[str]) -> pathlib.Path:
        images.check_outputs([target := pathlib.Path(path).expanduser()], [self._video.path])
        return target

    def _repr_html_(self) -> str:
        video, clip = self._video, io.BytesIO()
        start = self.span.start_seconds - 2 if self.span else 0
        earliest, latest = video.times[[self._frames.start, self._frames.stop]]
        start = max(min(start, latest - _LONGEST_SHOWN), earliest)
        frames = video.frames_between(start, min(start + _LONGEST_SHOWN, latest))
        render.write(clip, video, self._grounding, frames)
        source = f"data:video/mp4;base64,{base64.b64encode(clip.getvalue()).decode()}"
        player = f'<video src="{source}" controls loop muted style="max-width: 100%"></video>'
        return f"{player}<pre>{html.escape(str(self))}</pre>"


def build_result(video: Video, found: Grounding, sentence: str, engine: str) -> Result:
    def span(start: int, end: int) -> Span:
        return Span(float(video.times[start]), float(video.times[end]), int(start), int(end))

    def tracked(tube: Tube) -> TrackedObject:
        named = tube.phrase or "", tube.position_id, tube.score or 0
        return TrackedObject(*named, span(tube.start, tube.end), tube.boxes_xyxy)

    whole = span(found.start, found.end) if found.end > found.start else None
    moments = tuple(map(tuple, found.moments.tolist()))
    notes = engine, *phrases.language_notes(sentence), *found.notes
    named = tuple(phrase.position for phrase in phrases.find_phrases(sentence))
    size = found.width, found.height
    ranked = tuple(
        Occurrence(span(one.start, one.end), one.score, tuple(map(tracked, one.tubes)))
        for one in found.occurrences
    )
    objects = ranked[0].objects if ranked else ()
    return Result(found.caption, *size, whole, objects, moments, notes, video, found, named, ranked)
