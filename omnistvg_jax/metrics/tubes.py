"""BOSTVG's scores, as percentages, under the two protocols of docs/evaluation.md."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.formats.grounding import Annotation, Event, Grounding
from omnistvg_jax.ops import boxes

PROTOCOLS = ("strict", "official")
GROUPS = {"all": (0, np.inf), "low": (1, 3), "medium": (4, 6), "high": (7, np.inf)}
METRICS = ("m_tIoU", "m_vIoU", "vIoU@0.3", "vIoU@0.5")
_NAMED_ABOVE = 0.2  # The vIoU from which a tube counts as its object's, and its word is judged.
_PAIRS_AT_ONCE = 2**17
_Pair = tuple[int, int, float]  # An object, its tube, and their IoU summed over the frames.


class _Video(NamedTuple):
    tiou: float = 0.0
    viou: float = 0.0
    right_words: Sequence[bool] = ()  # For each pair whose word is judged.


def score(
    annotations: Mapping[str, Annotation], predictions: Mapping[str, Grounding], protocol: str
) -> dict[str, Any]:
    """Returns the metrics of each group (None where it is empty) and each video's scores."""
    videos = {
        key: _score_video(truth, predictions.get(key), protocol)
        for key, truth in annotations.items()
    }
    groups = {
        group: [videos[key] for key in videos if fewest <= len(annotations[key].tubes) <= most]
        for group, (fewest, most) in GROUPS.items()
    }
    for key, truth in annotations.items():
        if truth.sentence_type and truth.sentence_type not in (*GROUPS, "videos"):
            groups.setdefault(truth.sentence_type, []).append(videos[key])
    result = {group: _summarize(rows, protocol) for group, rows in groups.items()}
    result["videos"] = {
        key: {"tIoU": _percent(video.tiou), "vIoU": _percent(video.viou)}
        for key, video in videos.items()
    }
    return result


def _summarize(videos: Sequence[_Video], protocol: str) -> dict[str, Any]:
    tiou, viou = np.array([video[:2] for video in videos]).reshape(-1, 2).T
    columns = dict(zip(METRICS, (tiou, viou, viou > 0.3, viou > 0.5), strict=True))
    if protocol == "strict":  # The other has no pairs that last.
        columns["word_accuracy"] = np.array([w for video in videos for w in video.right_words])
    return {name: _percent(c.mean()) if c.size else None for name, c in columns.items()}


def _group_names(scores: Mapping[str, Any]) -> list[str]:
    return [name for name in scores if name != "videos"]


def format_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Lays out the paper's table for each protocol in `scores`."""
    blocks = []
    for protocol, groups in scores.items():
        names = list(groups["all"])
        lines = [f"{protocol:<16}" + "".join(f"  {name:>8}" for name in names)]
        for group in _group_names(groups):
            cells = {n: "-" if v is None else f"{v:.2f}" for n, v in groups[group].items()}
            lines.append(
                f"  {group:<14}" + "".join(f"  {cells[n]:>{max(len(n), 8)}}" for n in names)
            )
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _percent(share: float) -> float:
    return round(100 * float(share), 4)


def _score_video(truth: Annotation, guess: Grounding | None, protocol: str) -> _Video:
    if guess is None:
        return _Video()
    true_end = truth.end
    if protocol == "official":  # The authors' evaluator loses the last annotated frame.
        true_end = min(truth.end, truth.num_frames or truth.end) - 1
    start, end = max(truth.start, guess.start), min(true_end, guess.end)
    if end <= start:
        return _Video()
    union = max(true_end, guess.end) - min(truth.start, guess.start)
    tiou = (end - start) / union
    if not (truth.tubes and guess.tubes):
        return _Video(tiou)
    if protocol == "official":
        return _Video(
            tiou, _official_total(_stretches(truth, guess, start, end, gaps=False)) / union
        )
    pairs, has_choice = pair_up(truth, guess, start, end), names_several(truth)
    total = _strict_total(_stretches(truth, guess, start, end), pairs)
    right_words = [
        truth.tubes[row].position_id == guess.tubes[column].position_id
        for row, column, overlap in pairs
        if has_choice and overlap / union > _NAMED_ABOVE
    ]
    return _Video(tiou, total / union, right_words)


def names_several(truth: Annotation) -> bool:
    return len({tube.position_id for tube in truth.tubes}) > 1


def box_scale(truth: Annotation, guess: Grounding) -> np.ndarray:
    """Takes predicted boxes to the annotation's pixels."""
    return np.tile([truth.width / guess.width, truth.height / guess.height], 2)


class _Stretch(NamedTuple):
    """Some frames in all of which the same objects and the same tubes are present."""

    objects: np.ndarray  # [N] indices
    tubes: np.ndarray  # [M]
    true: np.ndarray  # [frames, N, 4]
    guess: np.ndarray  # [frames, M, 4] in the annotation's pixels


def _runs(grounding: Event, gaps: bool) -> np.ndarray:
    """Returns [N, 3] the start and the end of each stay of an object, and the object's index."""
    runs = []
    for index, tube in enumerate(grounding.tubes):
        edges = np.flatnonzero(np.diff(tube.present | (not gaps), prepend=False, append=False))
        runs += [(*ends, index) for ends in tube.start + edges.reshape(-1, 2)]
    return np.array(runs, int).reshape(-1, 3)


def _stretches(
    truth: Annotation, guess: Grounding, start: int, end: int, *, gaps: bool = True
) -> Iterator[_Stretch]:
    """Leaves out the frames that lack either, which score 0. With `gaps`, zeros are no box."""
    factors, runs = box_scale(truth, guess), [_runs(side, gaps) for side in (truth, guess)]
    for first, last in itertools.pairwise(np.unique(np.concatenate(runs)[:, :2].clip(start, end))):
        objects, tubes = (r[(r[:, 0] <= first) & (first < r[:, 1]), 2] for r in runs)
        if not (pairs := len(objects) * len(tubes)):
            continue
        step = max(_PAIRS_AT_ONCE // pairs, 1)
        for low in range(first, last, step):
            frames = low, min(low + step, last)
            true, found = _boxes(truth, objects, *frames), _boxes(guess, tubes, *frames)
            yield _Stretch(objects, tubes, true, found * factors)


def _boxes(grounding: Event, indices: np.ndarray, start: int, end: int) -> np.ndarray:
    tubes = (grounding.tubes[index] for index in indices)
    return np.stack([tube.boxes_xyxy[start - tube.start : end - tube.start] for tube in tubes], 1)


def pair_up(truth: Annotation, guess: Grounding, start: int, end: int) -> list[_Pair]:
    """Gives each object the tube that it has under the strict protocol, if any."""
    sums = np.zeros((len(truth.tubes), len(guess.tubes)))
    for part in _stretches(truth, guess, start, end):
        iou = boxes.iou(part.true[:, :, None], part.guess[:, None])
        sums[np.ix_(part.objects, part.tubes)] += iou.sum(0)
    best = zip(*linear_sum_assignment(sums, maximize=True), strict=True)
    return [(int(n), int(m), float(sums[n, m])) for n, m in best if sums[n, m] > 0]


def _strict_total(stretches: Iterator[_Stretch], pairs: list[_Pair]) -> float:
    (rows, columns), total = np.array([pair[:2] for pair in pairs], int).reshape(-1, 2).T, 0.0
    for part in stretches:
        both = np.isin(rows, part.objects) & np.isin(columns, part.tubes)
        true = part.true[:, np.searchsorted(part.objects, rows[both])]
        found = part.guess[:, np.searchsorted(part.tubes, columns[both])]
        total += boxes.iou(true, found).sum() / (len(part.objects) + len(part.tubes) - both.sum())
    return float(total)


def _official_total(stretches: Iterator[_Stretch]) -> float:
    total = 0.0
    for part in stretches:
        # The authors' matcher reads corner coordinates as if they were centres and sizes.
        costs = boxes.matching_cost(part.guess[:, :, None], part.true[:, None])
        for cost, guess, true in zip(costs, part.guess, part.true, strict=True):
            rows, columns = linear_sum_assignment(cost)
            total += boxes.iou(guess[rows], true[columns]).mean()
    return float(total)
