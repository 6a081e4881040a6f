"""BOSTVG's metrics (tIoU and vIoU), as percentages, under the protocols of docs/evaluation.md.

The "official" protocol reproduces the authors' evaluator, which matches boxes anew in each frame.
The "strict" one matches whole tubes once, and penalises missed objects and extra tubes.

Under both, a sentence that is marked as absent scores 100 if the prediction is empty, and else 0.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tabulate
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.formats.annotations import is_absent
from omnistvg_jax.formats.grounding import Annotation, Event, Grounding, Tube
from omnistvg_jax.ops import boxes

PROTOCOLS = ("strict", "official")
GROUPS = {"all": (0, np.inf), "low": (1, 3), "medium": (4, 6), "high": (7, np.inf)}  # By objects.
METRICS = ("m_tIoU", "m_vIoU", "vIoU@0.3", "vIoU@0.5")
_WORD_ACCURACY_MIN_VIOU = 0.2  # Only matched pairs above this vIoU count towards word accuracy.
_MAX_BOX_PAIRS = 2**17  # Bounds the memory of a pairwise IoU.


class MatchedPair(NamedTuple):
    gt_index: int
    pred_index: int
    viou: float
    has_wrong_word: bool


class _VideoScore(NamedTuple):
    tiou: float = 0.0
    viou: float = 0.0
    correct_words: Sequence[bool] = ()
    is_absent: bool = False  # Whether the label says so.
    is_answered_wrongly: bool = False  # A false alarm if it is absent, and otherwise a miss.


def score(
    annotations: Mapping[str, Annotation], predictions: Mapping[str, Grounding], protocol: str
) -> dict[str, Any]:
    """Returns the metrics of each group (None if empty) and, under "videos", of each video.

    Only labels with an absent sentence get the groups "present" and "absent", and the rates of
    misses and false alarms.
    """
    has_absent = any(map(is_absent, annotations.values()))
    names = *GROUPS, *("present", "absent") * has_absent
    videos, groups = {}, {group: list[_VideoScore]() for group in names}
    for key, gt in annotations.items():
        video = _score_record(gt, predictions.get(key), protocol)
        videos[key] = {"tIoU": _percent(video.tiou), "vIoU": _percent(video.viou)}
        for group, (fewest, most) in GROUPS.items():
            if fewest <= len(gt.tubes) <= most:
                groups[group].append(video)
        if has_absent:
            groups["absent" if video.is_absent else "present"].append(video)
        if gt.sentence_type and gt.sentence_type not in (*names, "videos"):
            groups.setdefault(gt.sentence_type, []).append(video)
    means = {group: _average(rows, protocol, has_absent) for group, rows in groups.items()}
    return means | {"videos": videos}


def _average(videos: Sequence[_VideoScore], protocol: str, has_absent: bool) -> dict[str, Any]:
    tiou, viou = np.array([video[:2] for video in videos]).reshape(-1, 2).T
    columns = dict(zip(METRICS, (tiou, viou, viou > 0.3, viou > 0.5), strict=True))
    if protocol == "strict":  # The official protocol does not match whole tubes.
        columns["word_accuracy"] = np.array([w for video in videos for w in video.correct_words])
    if has_absent:
        for name, kind in ("misses", False), ("false_alarms", True):
            columns[name] = np.array([v.is_answered_wrongly for v in videos if v.is_absent == kind])
    return {name: _percent(c.mean()) if c.size else None for name, c in columns.items()}


def _percent(fraction: float) -> float:
    return round(100 * float(fraction), 4)


def format_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Formats the paper's table for each protocol in `scores`."""
    tables = []
    for protocol, groups in scores.items():
        rows = [{protocol: name} | row for name, row in groups.items() if name != "videos"]
        tables.append(tabulate.tabulate(rows, "keys", "plain", floatfmt=".2f", missingval="-"))
    return "\n\n".join(tables)


def finds_nothing(pred: Grounding) -> bool:
    return pred.end <= pred.start and not pred.tubes


def _score_record(gt: Annotation, pred: Grounding | None, protocol: str) -> _VideoScore:
    """A record with no prediction is answered wrongly, whether or not its sentence is absent."""
    if pred is None or finds_nothing(pred) != is_absent(gt):
        return _VideoScore(is_absent=is_absent(gt), is_answered_wrongly=True)
    return _VideoScore(1, 1, is_absent=True) if is_absent(gt) else _score_video(gt, pred, protocol)


def _score_video(gt: Annotation, pred: Grounding, protocol: str) -> _VideoScore:
    gt_end = gt.end
    if protocol == "official":  # The authors' evaluator drops the last annotated frame.
        gt_end = min(gt.end, gt.num_frames or gt.end) - 1
    start, end = max(gt.start, pred.start), min(gt_end, pred.end)
    if end <= start:
        return _VideoScore()
    union = max(gt_end, pred.end) - min(gt.start, pred.start)
    tiou = (end - start) / union
    if protocol == "official":
        return _VideoScore(tiou, _official_iou_sum(gt, pred, start, end) / union)
    (correct_word_viou, wrong_word_viou, *_), pairs = match_tubes(gt, pred)
    counted = [pair for pair in pairs if pair.viou > _WORD_ACCURACY_MIN_VIOU]
    words = [not pair.has_wrong_word for pair in counted] if has_several_words(gt) else []
    # Rounding errors must not lift a vIoU of exactly 0.3 or 0.5 above that threshold.
    return _VideoScore(tiou, round(correct_word_viou + wrong_word_viou, 12), words)


def _official_iou_sum(gt: Annotation, pred: Grounding, start: int, end: int) -> float:
    """Sums, over the frames `[start, end)`, the mean IoU of each frame's matched boxes."""
    total = 0.0
    for _, _, gt_boxes, pred_boxes in _box_chunks(gt, pred, start, end):
        # The authors' matcher reads corner coordinates as if they were centres and sizes.
        costs = boxes.matching_cost(pred_boxes[:, :, None], gt_boxes[:, None])
        for frame, cost in enumerate(costs):
            rows, columns = linear_sum_assignment(cost)
            total += boxes.iou(pred_boxes[frame, rows], gt_boxes[frame, columns]).mean()
    return float(total)


def match_tubes(gt: Annotation, pred: Grounding) -> tuple[list[float], list[MatchedPair]]:
    """Matches predicted tubes to objects under the strict protocol. The spans must overlap.

    Each frame of both spans is divided equally among its pairs, missed objects and extra tubes.

    Returns:
        Five fractions of the spans' union, and the matched pairs. The first two fractions add up
        to the vIoU: the IoU of the pairs with the correct word, and of those with a wrong word.
        The others are lost to missed objects, to extra tubes and to inexact boxes.
    """
    start, end = max(gt.start, pred.start), min(gt.end, pred.end)
    union = max(gt.end, pred.end) - min(gt.start, pred.start)
    iou_sums = np.zeros((len(gt.tubes), len(pred.tubes)))
    for gt_ids, pred_ids, gt_boxes, pred_boxes in _box_chunks(gt, pred, start, end):
        iou = boxes.iou(gt_boxes[:, :, None], pred_boxes[:, None])
        iou_sums[np.ix_(gt_ids, pred_ids)] += iou.sum(0)

    pairs, num_matched, matched_iou = [], np.zeros(end - start), np.zeros((2, end - start))
    for row, column in np.transpose(linear_sum_assignment(iou_sums, maximize=True)).tolist():
        if not iou_sums[row, column]:
            continue
        gt_tube, pred_tube = gt.tubes[row], pred.tubes[column]
        is_wrong = has_several_words(gt) and gt_tube.position_id != pred_tube.position_id
        pairs.append(MatchedPair(row, column, float(iou_sums[row, column]) / union, is_wrong))
        frames, iou = tube_iou(pred_tube, gt_tube, box_scale(gt, pred))
        inside = (start <= frames) & (frames < end)
        matched_iou[int(is_wrong), frames[inside] - start] += iou[inside]
        num_matched[frames[inside] - start] += 1

    missed, extra = (_count_boxes(side.tubes, start, end) - num_matched for side in (gt, pred))
    per_frame = np.stack([*matched_iou, missed, extra, num_matched - matched_iou.sum(0)])
    fractions = (per_frame / (num_matched + missed + extra).clip(min=1)).sum(1) / union
    return fractions.tolist(), pairs


def tube_iou(tube: Tube, other: Tube, scale: np.ndarray | float = 1) -> tuple[np.ndarray, ...]:
    """Returns the frames where both have a box, and the IoU in each. `scale` multiplies `tube`."""
    frames = np.arange(max(tube.start, other.start), min(tube.end, other.end))
    first, second = (t.boxes_xyxy[frames - t.start] for t in (tube, other))
    both = first.any(1) & second.any(1)
    return frames[both], boxes.iou(first[both] * scale, second[both])


def box_scale(gt: Annotation, pred: Grounding) -> np.ndarray:
    """Returns the [4] factors that convert predicted boxes to the annotation's pixels."""
    return np.tile([gt.width / pred.width, gt.height / pred.height], 2)


def has_several_words(gt: Annotation) -> bool:
    """Word accuracy only counts videos whose objects are named by different words."""
    return len({tube.position_id for tube in gt.tubes}) > 1


def _count_boxes(tubes: Sequence[Tube], start: int, end: int) -> np.ndarray:
    """Returns how many of the tubes have a box in each frame of `[start, end)`."""
    counts = np.zeros(end - start)
    for tube in tubes:
        frames = tube.start + np.flatnonzero(tube.present)
        counts[frames[(start <= frames) & (frames < end)] - start] += 1
    return counts


def _box_chunks(gt: Annotation, pred: Grounding, start: int, end: int) -> Iterator[tuple[Any, ...]]:
    """Cuts `[start, end)` into chunks of T frames that the same N objects and M tubes cover.

    Yields their indices, [N] and [M], and their boxes in the annotation's pixels, [T, N, 4] and
    [T, M, 4]. Frames with no object or no tube score 0, and are left out.
    """
    extents = [
        np.array([(t.start, t.end) for t in x.tubes], int).reshape(-1, 2) for x in (gt, pred)
    ]
    for first, last in itertools.pairwise(np.unique(np.concatenate(extents).clip(start, end))):
        gt_ids, pred_ids = (np.flatnonzero((e[:, 0] <= first) & (first < e[:, 1])) for e in extents)
        if not (num_pairs := len(gt_ids) * len(pred_ids)):
            continue
        for low in range(first, last, step := max(_MAX_BOX_PAIRS // num_pairs, 1)):
            high = min(low + step, last)
            pred_boxes = _stack_boxes(pred, pred_ids, low, high) * box_scale(gt, pred)
            yield gt_ids, pred_ids, _stack_boxes(gt, gt_ids, low, high), pred_boxes


def _stack_boxes(event: Event, indices: np.ndarray, start: int, end: int) -> np.ndarray:
    tubes = (event.tubes[index] for index in indices)
    return np.stack([tube.boxes_xyxy[start - tube.start : end - tube.start] for tube in tubes], 1)
