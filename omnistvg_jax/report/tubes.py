"""The report's rows for tubes. Some embed their video, with the predicted and the true boxes."""

import dataclasses
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Event, Grounding, Tube
from omnistvg_jax.media import render
from omnistvg_jax.media.video import Video
from omnistvg_jax.metrics import breakdown
from omnistvg_jax.report import clips, names
from omnistvg_jax.report.document import ReportContent, ReportContext, ReportRow, TimelineRow
from omnistvg_jax.tasks.base import Evaluation

_COLUMNS = "vIoU", "official vIoU", "tIoU"
_GREY = "hsl(0, 0%, 80%)"


def build_content(
    evaluation: Evaluation, context: ReportContext, videos: pathlib.Path, position_base: int
) -> ReportContent:
    strict, official = (evaluation.scores[name]["videos"] for name in ("strict", "official"))
    embedded = context.keys_to_embed({key: strict[key]["vIoU"] for key in evaluation.predictions})

    def row(key: str, gt: Annotation) -> ReportRow:
        if not (pred := evaluation.predictions.get(key)):
            return context.skipped_row(key, gt.caption, len(_COLUMNS))
        pred = dataclasses.replace(pred, caption=context.swapped_sentences.get(key, pred.caption))
        view = _RecordView(gt.shifted(words=-position_base), pred.shifted(words=-position_base))
        values = strict[key]["vIoU"], official[key]["vIoU"], strict[key]["tIoU"]
        notes, clip = context.notes(key, gt.caption), None
        try:
            clip = view.clip(videos / (gt.video or key)) if key in embedded else None
        except UserError as error:
            notes.append(f"The video cannot be played: {error}")
        words = [(word, view.colours.get(n)) for n, word in enumerate(pred.caption.split())]
        details = view.breakdown, view.duration, list(view.timeline()), notes
        command = "" if clip else context.command_to_show(key)
        return ReportRow(key, words, values, *details, clip=clip, command=command)

    rows = [row(key, gt) for key, gt in evaluation.annotations.items()]
    return ReportContent("tubes", evaluation.scores, _COLUMNS, rows)


class _RecordView:
    """Presents one record's ground truth beside its prediction."""

    def __init__(self, gt: Annotation, pred: Grounding) -> None:
        self._gt, self._pred = gt, pred
        self._fps = pred.fps or gt.fps or 1
        self.duration = max(gt.num_frames or 0, pred.num_frames or 0, gt.end) / self._fps
        self.breakdown, self._matches = breakdown.tube_breakdown(gt, pred)
        self._is_swapped = gt.caption != pred.caption
        if self._is_swapped:  # The words of two different sentences cannot be compared.
            scored, wrong_words = breakdown.CREDITED_CAUSES
            self.breakdown[scored] += self.breakdown.pop(wrong_words)
        coloured = pred.tubes if self._is_swapped else (*gt.tubes, *pred.tubes)
        self.colours = render.word_colours(tube.position_id for tube in coloured)
        object_of = {match.pred_index: match.gt_index for match in self._matches}
        self._gt_names, self._pred_names = names.paired_names(gt, pred, object_of)

    def timeline(self) -> Iterator[TimelineRow]:
        """Yields a row for the span, for each true object, and for each unmatched prediction."""
        gt, pred = self._gt, self._pred
        spans = self._spans(gt), self._spans(pred)
        texts = ("{:.1f} to {:.1f} s".format(*span[0]) if span else "none" for span in spans)
        yield TimelineRow("span", "true {}, predicted {}".format(*texts), *spans)
        matches = {match.gt_index: match for match in self._matches}
        for index, (tube, name) in enumerate(zip(gt.tubes, self._gt_names, strict=True)):
            note, pred_spans = "missed", []
            if match := matches.get(index):
                note = f"vIoU {100 * match.viou:.1f}, by {self._describe(match.pred_index)}"
                note += ": a wrong word" if match.has_wrong_word and not self._is_swapped else ""
                pred_spans = self._spans(pred.tubes[match.pred_index])
            yield TimelineRow(name, note, self._spans(tube), pred_spans, self._colour(tube, gt))
        matched = {match.pred_index for match in self._matches}
        for index, (tube, name) in enumerate(zip(pred.tubes, self._pred_names, strict=True)):
            if index not in matched:
                note = f"unmatched: {self._describe(index)}"
                yield TimelineRow(name, note, [], self._spans(tube), self._colour(tube, pred))

    def clip(self, path: pathlib.Path) -> dict[str, Any]:
        """Returns a small copy of the video, and the boxes that `player.js` draws over it."""
        gt = self._gt
        video = Video.open(path, segment=gt.segment, count=gt.file_frames)
        clip = clips.embed(video, self._fps)

        def overlays(event: Event, labels: list[str]) -> list[dict[str, Any]]:
            return [
                {"colour": self._colour(tube, event), "label": label}
                | {"boxes": _boxes_at(clip["frames"], tube, event)}
                for tube, label in zip(event.tubes, labels, strict=True)
            ]

        true, predicted = overlays(gt, self._gt_names), overlays(self._pred, self._pred_names)
        return clip | {"true": true, "predicted": predicted}

    def _colour(self, tube: Tube, event: Event) -> str:
        return _GREY if event is self._gt and self._is_swapped else self.colours[tube.position_id]

    def _describe(self, pred_index: int) -> str:
        text, score = (
            f'the tube "{self._pred_names[pred_index]}"',
            self._pred.tubes[pred_index].score,
        )
        return text if score is None else f"{text} (score {score:.2f})"

    def _spans(self, item: Event | Tube) -> list[list[float]]:
        seconds = [round(frame / self._fps, 2) for frame in (item.start, item.end)]
        return [seconds] if item.end > item.start else []


def _boxes_at(frame_ids: Sequence[int], tube: Tube, event: Event) -> list[Any]:
    """Returns the tube's normalized box in each of the frames, or None where it has none."""
    boxes = (tube.boxes_xyxy / ([event.width, event.height] * 2)).round(4)
    start, end = max(tube.start, event.start), min(tube.end, event.end)
    seen = {n for n in frame_ids if start <= n < end and boxes[n - tube.start].any()}
    return [boxes[n - tube.start].tolist() if n in seen else None for n in frame_ids]
