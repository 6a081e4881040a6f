"""What grounding returns, and the files that it can be saved as."""

import base64
import collections
import dataclasses
import html
import io
import itertools
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import optional, outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import annotations, box_table, coco, davis, mot
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.inference import blurring, exports, feature_cache, object_numbers
from omnistvg_jax.language import phrases
from omnistvg_jax.media import cutting, effects, images, render
from omnistvg_jax.media.video import Video
from omnistvg_jax.pretrained import detector as detectors

_NOTEBOOK_SECONDS = 60.0  # The longest video that is embedded in a notebook.
_MAX_PRINTED = 5  # The number of moments or occurrences that `str` lists.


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
    position: int  # The index of the sentence's word that names it, from 0.
    score: float
    span: Span
    # x1, y1, x2, y2 pixels for each frame, or zeros where the object is hidden.
    boxes: np.ndarray = dataclasses.field(repr=False)
    # With masks, booleans [height, width] for each of those frames, read when they are asked for.
    masks: Sequence[np.ndarray] | None = dataclasses.field(default=None, repr=False)
    number: int = 0  # From 1. The object keeps it in other sentences about the same video.


@dataclasses.dataclass(frozen=True)
class Count:
    """How many objects one phrase has, over all the occurrences."""

    phrase: str
    at_once: int  # The most in any one frame.
    in_all: int

    def __str__(self) -> str:
        return f"{self.phrase}: {self.at_once} at once, {self.in_all} in all"


@dataclasses.dataclass(frozen=True, eq=False)
class Occurrence:
    """One time that the event happens."""

    span: Span
    score: float
    objects: tuple[TrackedObject, ...]
    unsure: str = ""  # The part of the sentence that is in doubt, or empty if the answer is sure.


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
    _prediction: Grounding = dataclasses.field(repr=False)
    _phrase_positions: tuple[int, ...] = dataclasses.field(repr=False)
    occurrences: tuple[Occurrence, ...] = ()  # Best first: `span` and `objects` are the first's.
    # The sentence as it was typed, and the detector that finds more of its objects for a blur.
    _typed: str = dataclasses.field(default="", repr=False)
    _detector: str = dataclasses.field(default=detectors.DEFAULT, repr=False)

    def __str__(self) -> str:
        lines = [f"Span: {self.span}" if self.span else "Nothing was found, so there are no tubes."]
        lines[0] += "".join(map(_doubt, self.occurrences[:1]))
        for name, o in zip(self._object_names(), self.objects, strict=True):
            lines.append(f"  {name}: {o.span}, score {o.score:.2f}, number {o.number}")
        for start, end, score in self.moments[:_MAX_PRINTED]:
            lines.append(f"  {start:.2f} to {end:.2f} s, score {score:.2f}")
        if not self.moments:
            for other in self.occurrences[1:_MAX_PRINTED]:
                lines.append(f"Also: {other.span}, score {other.score:.2f}{_doubt(other)}")
            if (more := len(self.occurrences) - _MAX_PRINTED) > 0:
                lines.append(f"And {more} less likely occurrences.")
        return "\n".join([*lines, *self.notes])

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Writes a prediction in BOSTVG's format, keyed by the video's file name."""
        annotations.write_events(self._output_path(path), {self._video.path.name: self._prediction})

    def save_mot(self, path: str | os.PathLike[str]) -> None:
        """Writes MOTChallenge text or, for a name that ends in .zip, CVAT's archive of it."""
        mot.write(self._output_path(path), self._prediction, self._phrase_positions)

    def save_video(self, path: str | os.PathLike[str]) -> None:
        """Writes an mp4 with the objects, the sentence and a timeline, and without sound."""
        with outputs.writing(self._output_path(path)) as partial, partial.open("wb") as file:
            render.write(file, self._video, self._prediction, self._searched_frames)

    def save_clip(
        self, path: str | os.PathLike[str], *, margin: float = cutting.MARGIN
    ) -> list[pathlib.Path]:
        """Cuts each occurrence from the original, with its sound, and returns the files.

        A clip begins `margin` seconds before its occurrence, and ends as long after it.
        The best gets the name given, such as fall.mp4, and the next ones fall.2.mp4 and so on.
        """
        if not self.span:
            raise UserError("Nothing was found, so there is no span to cut.")
        best, count = self._output_path(path), len(self.occurrences)
        later = (best.with_suffix(f".{rank}{best.suffix}") for rank in itertools.count(2))
        targets = [best, *map(self._output_path, itertools.islice(later, count - 1))]
        for occurrence, target in zip(self.occurrences, targets, strict=True):
            self._cut(occurrence, target, margin)
        for stale in itertools.takewhile(pathlib.Path.is_file, later):
            outputs.remove_stale(stale, images.files_of(self._video.path))
        return targets

    def _cut(
        self, occurrence: Occurrence, path: pathlib.Path, margin: float = cutting.MARGIN
    ) -> None:
        frames = range(occurrence.span.start_frame, occurrence.span.end_frame)
        cutting.write(path, self._video, cutting.with_margin(self._video, frames, margin))

    def count(self) -> list[Count]:
        """Returns a count for each phrase of the sentence."""
        named = {phrase.position: phrase.text for phrase in phrases.find_phrases(self._typed)}
        named |= {tube.position_id: tube.phrase or "" for tube in self._prediction.all_tubes}
        counts = []
        for position, phrase in sorted(named.items()):
            shown = collections.defaultdict(set)  # The frames of each object, by its number.
            for tube in (t for t in self._prediction.all_tubes if t.position_id == position):
                shown[tube.number].update((tube.start + np.flatnonzero(tube.present)).tolist())
            per_frame = collections.Counter(itertools.chain(*shown.values()))
            counts.append(Count(phrase, max(per_frame.values(), default=0), len(shown)))
        return counts

    def save_trails(self, path: str | os.PathLike[str], *, keep: Iterable[int] = ()) -> None:
        """Writes an mp4 with the path of each object, or of those numbers, in its own colour."""
        target, frames = self._video_path(path), self._searched_frames
        tubes = self._numbered(keep) or self._prediction.all_tubes
        effects.write(target, self._video, frames, effects.with_trails(self._video, frames, tubes))

    def save_following(self, path: str | os.PathLike[str], *, keep: Iterable[int] = ()) -> None:
        """Writes an mp4 that is cropped around the first object, or the one with that number."""
        target, tubes = self._video_path(path), self._numbered(keep)
        tubes = tubes or self._numbered(one.number for one in self.objects[:1])
        if len({tube.number for tube in tubes}) > 1:
            raise UserError("A crop follows one object, so give one number to keep.")
        if not any(tube.present.any() for tube in tubes):
            raise UserError("No object was found, so there is none to follow.")
        frames = range(min(tube.start for tube in tubes), max(tube.end for tube in tubes))
        effects.write(target, self._video, frames, effects.following(self._video, frames, tubes))

    def save_blurred(
        self, path: str | os.PathLike[str], *, keep: Iterable[int] = (), others: bool = False
    ) -> None:
        """Writes a silent mp4 in which the sentence's objects are blurred, except those to `keep`.

        With `others`, everyone is blurred but those to `keep`, by default the sentence's objects.
        Watch the video before you share it: an object that the detector misses stays visible.
        """
        target, frames = self._video_path(path), self._searched_frames
        regions = self._blurred_regions(keep, others)
        if regions.is_empty and not others:
            raise UserError(f"Nothing was found to blur, so {target} was not written.")
        effects.write(target, self._video, frames, effects.blurred(self._video, frames, regions.at))

    def _blurred_regions(self, keep: Iterable[int], others: bool) -> blurring.Regions:
        spared = self._numbered(keep) or self._prediction.all_tubes * others
        detector = feature_cache.attach(detectors.Detector(self._detector))
        inputs = self._video, self._prediction, self._typed, spared, detector
        return blurring.Regions(*inputs, others=others)

    def _numbered(self, numbers: Iterable[int]) -> tuple[Tube, ...]:
        """Returns the tubes of the objects with those numbers."""
        tubes = self._prediction.all_tubes
        wanted = set(numbers) if isinstance(numbers, Iterable) else {numbers}
        known = sorted({tube.number or 0 for tube in tubes})
        for number in wanted.difference(known):
            choices = f"Its objects are {', '.join(map(str, known))}" if known else "It has none"
            raise UserError(f"The result has no object with the number {number!r}. {choices}.")
        return tuple(tube for tube in tubes if tube.number in wanted)

    def _video_path(self, path: str | os.PathLike[str]) -> pathlib.Path:
        cutting.check_name(target := self._output_path(path))
        return target

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each box or, if the model gives none, for each moment."""
        rows = exports.csv_rows(self._video.path.name, self._video, self._prediction)
        box_table.write(self._output_path(path), rows)

    def save_coco(self, folder: str | os.PathLike[str]) -> None:
        """Writes the sampled frames that have boxes, and their annotations in COCO's format."""
        target = pathlib.Path(folder).expanduser()
        images.check_outputs(coco.files(target), [self._video.path])
        coco.write(target, self._coco_frames())

    def save_davis(self, folder: str | os.PathLike[str]) -> list[pathlib.Path]:
        """Writes an indexed PNG for each frame into FOLDER/VIDEO/, and returns that folder."""
        tubes = self._prediction.all_tubes
        if tubes and all(tube.masks is None for tube in tubes):
            raise UserError("There are no masks to save; ask for them with masks=True.")
        target = davis_folder(pathlib.Path(folder).expanduser(), self._video.path)
        images.check_outputs([target / "frame.png"], [self._video.path])
        davis.write(target, exports.davis_frames(self._video, tubes, self._searched_frames))
        return [target]

    def to_supervision(self, frame: int | None = None) -> Any:
        """Returns a frame's objects as `supervision.Detections`. The default is the span's first.

        Tracker IDs count from 1 as in `save_mot`, and class names are the objects' phrases.
        """
        supervision = optional.require("supervision", "`to_supervision`")
        frame = self._prediction.start if frame is None else frame
        if frame not in range(self._video.num_frames):
            raise UserError(f"The frames are 0 to {self._video.num_frames - 1}, not {frame!r}.")
        tubes, frame = self._prediction.all_tubes, int(frame)
        shown = {number: tube for number, tube in enumerate(tubes, 1) if tube.shows(frame)}
        classes = list(dict.fromkeys([*self._phrase_positions, *(t.position_id for t in tubes)]))
        masks = (
            np.zeros((len(shown), self.height, self.width), bool)
            if any(t.masks for t in tubes)
            else None
        )
        for row, tube in enumerate(shown.values()):
            if masks is not None and tube.masks:
                masks[row] = tube.mask_at(frame)
        return supervision.Detections(
            xyxy=np.reshape([t.boxes_xyxy[frame - t.start] for t in shown.values()], (-1, 4)),
            mask=masks,
            confidence=np.array([tube.score or 0 for tube in shown.values()], float),
            class_id=np.array([classes.index(t.position_id) for t in shown.values()], int),
            tracker_id=np.array(list(shown), int),
            data={"class_name": np.array([tube.phrase or "" for tube in shown.values()], str)},
        )

    def _coco_frames(self) -> Iterator[coco.Frame]:
        return exports.coco_frames(self._video, self._prediction)

    def _object_names(self, rank: int = 0) -> list[str]:
        """Returns an occurrence's phrases and, where they repeat, their labels in the video."""
        tubes = self._prediction.occurrences[rank].tubes if self.occurrences else ()
        totals = collections.Counter(tube.position_id for tube in tubes)
        return [
            (tube.phrase or "") + (f" ({name})" if totals[tube.position_id] > 1 else "")
            for tube, name in zip(tubes, render.tube_names(self.sentence, tubes), strict=True)
        ]

    @property
    def _searched_frames(self) -> range:
        return self._prediction.part or range(self._video.num_frames)

    def _output_path(self, path: str | os.PathLike[str]) -> pathlib.Path:
        images.check_outputs([target := pathlib.Path(path).expanduser()], [self._video.path])
        return target

    def _repr_html_(self) -> str:
        video, clip = self._video, io.BytesIO()
        start = self.span.start_seconds - 2 if self.span else 0
        earliest, latest = video.times[[self._searched_frames.start, self._searched_frames.stop]]
        start = max(min(start, latest - _NOTEBOOK_SECONDS), earliest)
        frames = video.frames_between(start, min(start + _NOTEBOOK_SECONDS, latest))
        render.write(clip, video, self._prediction, frames)
        source = f"data:video/mp4;base64,{base64.b64encode(clip.getvalue()).decode()}"
        player = f'<video src="{source}" controls loop muted style="max-width: 100%"></video>'
        return f"{player}<pre>{html.escape(str(self))}</pre>"


def _doubt(occurrence: Occurrence) -> str:
    text = f', unsure of "{occurrence.unsure}" (a chance of {occurrence.score:.2f})'
    return text if occurrence.unsure else ""


def davis_folder(folder: pathlib.Path, video: pathlib.Path) -> pathlib.Path:
    """Returns the video's own folder in DAVIS's layout, which `folder` may be already."""
    name = video.resolve().name if video.is_dir() else video.stem
    return folder if folder.resolve().name == name else folder / name


def build_result(
    video: Video,
    prediction: Grounding,
    sentence: str,
    engine_name: str,
    detector: str = detectors.DEFAULT,
) -> Result:
    """Converts an engine's prediction to the public types."""
    prediction = object_numbers.assign(video, prediction)

    def span(item: Any) -> Span:
        start, end = int(item.start), int(item.end)
        return Span(float(video.times[start]), float(video.times[end]), start, end)

    def tracked(tube: Tube) -> TrackedObject:
        phrase, score = tube.phrase or "", tube.score or 0
        return TrackedObject(
            phrase,
            tube.position_id,
            score,
            span(tube),
            tube.boxes_xyxy,
            tube.masks,
            tube.number or 0,
        )

    occurrences = tuple(
        Occurrence(span(o), o.score, tuple(map(tracked, o.tubes)), o.doubt)
        for o in prediction.occurrences
    )
    return Result(
        sentence=prediction.caption,
        width=prediction.width,
        height=prediction.height,
        span=span(prediction) if prediction.end > prediction.start else None,
        objects=occurrences[0].objects if occurrences else (),
        moments=tuple(map(tuple, prediction.moments.tolist())),
        notes=(engine_name, *phrases.language_notes(sentence), *prediction.notes),
        occurrences=occurrences,
        _typed=sentence,
        _detector=detector,
        _video=video,
        _prediction=prediction,
        _phrase_positions=tuple(phrase.position for phrase in phrases.find_phrases(sentence)),
    )
