"""BOSTVG's scores, as percentages, under the two protocols of docs/evaluation.md."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.annotations import Grounding, Tube
from omnistvg_jax.ops import boxes

PROTOCOLS = ("strict", "official")
GROUPS = {"all": (0, np.inf), "low": (1, 3), "medium": (4, 6), "high": (7, np.inf)}
METRICS = ("m_tIoU", "m_vIoU", "vIoU@0.3", "vIoU@0.5")
_NAMED_ABOVE = 0.2  # The vIoU from which a tube counts as its object's, and its word is judged.


class _Video(NamedTuple):
    tiou: float = 0.0
    viou: float = 0.0
    right_words: Sequence[bool] = ()  # For each pair whose word is judged.


def score(
    annotations: Mapping[str, Grounding], predictions: Mapping[str, Grounding], protocol: str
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


def group_names(scores: Mapping[str, Any]) -> list[str]:
    return [name for name in scores if name != "videos"]


def format_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Lays out the paper's table for each protocol in `scores`."""
    blocks = []
    for protocol, groups in scores.items():
        names = list(groups["all"])
        lines = [f"{protocol:<16}" + "".join(f"  {name:>8}" for name in names)]
        for group in group_names(groups):
            cells = {n: "-" if v is None else f"{v:.2f}" for n, v in groups[group].items()}
            lines.append(
                f"  {group:<14}" + "".join(f"  {cells[n]:>{max(len(n), 8)}}" for n in names)
            )
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _percent(share: float) -> float:
    return round(100 * float(share), 4)


def _score_video(truth: Grounding, guess: Grounding | None, protocol: str) -> _Video:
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
    # Frames past the last box score 0, so they need no memory.
    last = max(start, min(end, max(tube.end for tube in truth.tubes)))
    dense = *_dense(truth.tubes, start, last), *_dense(guess.tubes, start, last)
    if protocol == "official":
        return _Video(tiou, _official_total(*dense) / union)
    total, pairs = _strict_total(*dense)
    has_choice = len({tube.position_id for tube in truth.tubes}) > 1
    right_words = [
        truth.tubes[row].position_id == guess.tubes[column].position_id
        for row, column, overlap in pairs
        if has_choice and overlap / union > _NAMED_ABOVE
    ]
    return _Video(tiou, total / union, right_words)


def _dense(tubes: Sequence[Tube], start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns boxes [frames, tubes, 4] and where they are present. Absent boxes have no area."""
    xyxy = np.zeros((end - start, len(tubes), 4))
    present = np.zeros(xyxy.shape[:2], bool)
    for index, tube in enumerate(tubes):
        frames = np.arange(max(start, tube.start), min(end, tube.end))
        xyxy[frames - start, index] = tube.boxes_xyxy[frames - tube.start]
        present[frames - start, index] = True
    return xyxy, present


def _strict_total(
    true: np.ndarray, has_true: np.ndarray, guess: np.ndarray, has_guess: np.ndarray
) -> tuple[float, list[tuple[int, int, float]]]:
    """Also returns each pair: its object, its tube and their IoU summed over the frames."""
    iou = boxes.iou(true[:, :, None], guess[:, None])
    sums = iou.sum(0)
    rows, columns = linear_sum_assignment(sums, maximize=True)
    overlapping = sums[rows, columns] > 0
    rows, columns = rows[overlapping], columns[overlapping]
    paired = (has_true[:, rows] & has_guess[:, columns]).sum(1)
    count = has_true.sum(1) + has_guess.sum(1) - paired
    total = float((iou[:, rows, columns].sum(1) / count.clip(min=1)).sum())
    return total, list(zip(rows, columns, sums[rows, columns], strict=True))


def _official_total(
    true: np.ndarray, has_true: np.ndarray, guess: np.ndarray, has_guess: np.ndarray
) -> float:
    iou = boxes.iou(guess[:, :, None], true[:, None])
    # The authors' matcher reads corner coordinates as if they were centres and sizes.
    cost = boxes.distance(guess[:, :, None], true[:, None])
    total = 0.0
    for frame in np.flatnonzero(has_true.any(1) & has_guess.any(1)):
        present = np.ix_(has_guess[frame], has_true[frame])
        total += iou[frame][present][linear_sum_assignment(cost[frame][present])].mean()
    return float(total)
