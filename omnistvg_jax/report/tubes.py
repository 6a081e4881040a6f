"""The report's cases for tubes. Some of them play, with their predicted and true boxes."""

import base64
import dataclasses
import io
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Event, Grounding, Tube
from omnistvg_jax.media import mp4, render, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.metrics import breakdown
from omnistvg_jax.report.document import ReportContent, ReportContext, ReportRow, TimelineRow
from omnistvg_jax.tasks.base import Evaluation

_COLUMNS = "vIoU", "official vIoU", "tIoU"
_LONGEST_SIDE = 480
_MOST_FPS = 12
_MOST_FRAMES = 360
_MOST_BYTES = 1_200_000  # Of a clip, so that a report stays small enough to send.
_GREY = "hsl(0, 0%, 80%)"


def build_content(
    evaluation: Evaluation, context: ReportContext, videos: pathlib.Path, position_base: int
) -> ReportContent:
    strict, official = (evaluation.scores[name]["videos"] for name in ("strict", "official"))
    playing = context.playing({key: strict[key]["vIoU"] for key in evaluation.predictions})

    def case(key: str, truth: Annotation) -> ReportRow:
        if not (guess := evaluation.predictions.get(key)):
            return context.unusable(key, truth.caption, len(_COLUMNS))
        guess = dataclasses.replace(guess, caption=context.given.get(key, guess.caption))
        sides = _Sides(truth.shifted(words=-position_base), guess.shifted(words=-position_base))
        values = strict[key]["vIoU"], official[key]["vIoU"], strict[key]["tIoU"]
        notes, clip = context.notes(key, truth.caption), None
        try:
            clip = sides.clip(videos / (truth.video or key)) if key in playing else None
        except UserError as error:
            notes.append(f"It cannot be played: {error}")
        about = sides.words(), values, sides.shares, sides.duration, list(sides.lanes())
        return ReportRow(key, *about, notes, clip=clip)

    cases = [case(*item) for item in evaluation.annotations.items()]
    return ReportContent("tubes", evaluation.scores, _COLUMNS, cases)


class _Sides:
    """A video's labels and its prediction. Under a control, their words cannot be compared."""

    def __init__(self, truth: Annotation, guess: Grounding) -> None:
        self._truth, self._guess, self._is_control = truth, guess, truth.caption != guess.caption
        self._fps = guess.fps or truth.fps or 1
        self.duration = max(truth.num_frames or 0, guess.num_frames or 0, truth.end) / self._fps
        self.shares, self._pairs = breakdown.tube_breakdown(truth, guess)
        if self._is_control:
            self.shares[breakdown.CREDITED_CAUSES[0]] += self.shares.pop(
                breakdown.CREDITED_CAUSES[1]
            )
        named = (*(() if self._is_control else truth.tubes), *guess.tubes)
        self._colours = render.word_colours(tube.position_id for tube in named)
        self._true, self._found = (render.tube_names(s.caption, s.tubes) for s in (truth, guess))

    def words(self) -> list[tuple[str, str | None]]:
        return [(word, self._colours.get(n)) for n, word in enumerate(self._guess.caption.split())]

    def lanes(self) -> Iterator[TimelineRow]:
        truth, guess = self._truth, self._guess
        spans = self._bars(truth), self._bars(guess)
        said = (f"{bars[0][0]:.1f} to {bars[0][1]:.1f} s" if bars else "none" for bars in spans)
        yield TimelineRow("span", "true {}, predicted {}".format(*said), *spans)
        pairs = {pair.gt_index: pair for pair in self._pairs}
        for index, (tube, name) in enumerate(zip(truth.tubes, self._true, strict=True)):
            note, bars = "missed", []
            if pair := pairs.get(index):
                note = f"vIoU {100 * pair.viou:.1f}, by {self._described(pair.pred_index)}"
                note += ": a wrong word" * (pair.has_wrong_word and not self._is_control)
                bars = self._bars(guess.tubes[pair.pred_index])
            yield TimelineRow(name, note, self._bars(tube), bars, self._colour(tube, is_true=True))
        for index in sorted({*range(len(guess.tubes))} - {pair.pred_index for pair in self._pairs}):
            tube, note = guess.tubes[index], f"spare: {self._described(index)}"
            yield TimelineRow(self._found[index], note, [], self._bars(tube), self._colour(tube))

    def clip(self, path: pathlib.Path) -> dict[str, Any]:
        truth = self._truth
        scale = min(_LONGEST_SIDE / max(truth.width, truth.height), 1)
        size = [2 * max(round(side * scale / 2), 1) for side in (truth.height, truth.width)]
        opened = Video.open(path, segment=truth.segment, count=truth.file_frames)
        sampled = sampling.sample(
            opened, sampling.uniform_sampler(_MOST_FPS, _MOST_FRAMES), size=size
        )
        fps = len(sampled.frame_ids) / sampled.video.num_frames * sampled.video.fps
        for crf in (26, 34, 42, 50):
            mp4.write(file := io.BytesIO(), sampled.samples.read(), fps, crf)
            if len(file.getvalue()) <= _MOST_BYTES:
                break

        def drawn(side: Event, names: list[str]) -> list[dict[str, Any]]:
            return [
                {"colour": self._colour(tube, side is truth), "label": name}
                | {"boxes": _shown_boxes(tube, side, sampled.frame_ids)}
                for tube, name in zip(side.tubes, names, strict=True)
            ]

        about = {"mp4": base64.b64encode(file.getvalue()).decode(), "fps": fps, "size": size[::-1]}
        tubes = {"true": drawn(truth, self._true), "predicted": drawn(self._guess, self._found)}
        return about | tubes

    def _colour(self, tube: Tube, is_true: bool = False) -> str:
        return _GREY if is_true and self._is_control else self._colours[tube.position_id]

    def _described(self, index: int) -> str:
        score = self._guess.tubes[index].score
        return f'the tube "{self._found[index]}"' + (
            "" if score is None else f" (score {score:.2f})"
        )

    def _bars(self, stretch: Event | Tube) -> list[list[float]]:
        ends = [round(frame / self._fps, 2) for frame in (stretch.start, stretch.end)]
        return [ends] if stretch.end > stretch.start else []


def _shown_boxes(tube: Tube, grounding: Event, frame_ids: np.ndarray) -> list[Any]:
    """Returns the box, in fractions, or None, for each frame of the clip."""
    fractions = (tube.boxes_xyxy / ([grounding.width, grounding.height] * 2)).round(4)
    start, end = max(tube.start, grounding.start), min(tube.end, grounding.end)
    return [fractions[n - tube.start].tolist() if start <= n < end else None for n in frame_ids]
