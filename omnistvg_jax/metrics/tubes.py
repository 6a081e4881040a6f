"""BOSTVG's scores, as percentages, under the two protocols of docs/evaluation.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from omnistvg_jax.annotations import Grounding, Tube
from omnistvg_jax.ops import boxes

PROTOCOLS = ("strict", "official")
GROUPS = {"all": (0, np.inf), "low": (1, 3), "medium": (4, 6), "high": (7, np.inf)}
METRICS = ("m_tIoU", "m_vIoU", "vIoU@0.3", "vIoU@0.5")


def score(
    annotations: Mapping[str, Grounding], predictions: Mapping[str, Grounding], protocol: str
) -> dict[str, Any]:
    """Returns the metrics of each group (None where it is empty) and each video's scores."""
    videos = {
        key: _score_video(truth, predictions.get(key), protocol)
        for key, truth in annotations.items()
    }
    result: dict[str, Any] = {}
    groups = {
        group: [videos[key] for key in videos if fewest <= len(annotations[key].tubes) <= most]
        for group, (fewest, most) in GROUPS.items()
    }
    for key, truth in annotations.items():
        if truth.sentence_type and truth.sentence_type not in (*GROUPS, "videos"):
            groups.setdefault(truth.sentence_type, []).append(videos[key])
    for group, rows in groups.items():
        result[group] = dict.fromkeys(METRICS)
        if rows:
            tiou, viou = np.array(rows).T
            columns = tiou, viou, viou > 0.3, viou > 0.5
            result[group] = {m: _percent(c.mean()) for m, c in zip(METRICS, columns, strict=True)}
    result["videos"] = {
        key: {"tIoU": _percent(tiou), "vIoU": _percent(viou)}
        for key, (tiou, viou) in videos.items()
    }
    return result


def group_names(scores: Mapping[str, Any]) -> list[str]:
    return [name for name in scores if name != "videos"]


def format_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Lays out the paper's table for each protocol in `scores`."""
    blocks = []
    for protocol, groups in scores.items():
        rows = [[protocol, *METRICS]]
        for group in group_names(groups):
            values = (groups[group][metric] for metric in METRICS)
            rows.append([f"  {group}", *("-" if v is None else f"{v:.2f}" for v in values)])
        blocks.append("\n".join(f"{r[0]:<16}" + "".join(f"{c:>10}" for c in r[1:]) for r in rows))
    return "\n\n".join(blocks)


def _percent(share: float) -> float:
    return round(100 * float(share), 4)


def _score_video(truth: Grounding, guess: Grounding | None, protocol: str) -> tuple[float, float]:
    if guess is None:
        return 0.0, 0.0
    true_end = truth.end
    if protocol == "official":  # The authors' evaluator loses the last annotated frame.
        true_end = min(truth.end, truth.num_frames or truth.end) - 1
    start, end = max(truth.start, guess.start), min(true_end, guess.end)
    if end <= start:
        return 0.0, 0.0
    union = max(true_end, guess.end) - min(truth.start, guess.start)
    frame_total = 0.0
    if truth.tubes and guess.tubes:
        total = _strict_total if protocol == "strict" else _official_total
        # Frames past the last box score 0, so they need no memory.
        last = max(start, min(end, max(tube.end for tube in truth.tubes)))
        frame_total = total(*_dense(truth.tubes, start, last), *_dense(guess.tubes, start, last))
    return (end - start) / union, frame_total / union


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
) -> float:
    iou = boxes.iou(true[:, :, None], guess[:, None])
    sums = iou.sum(0)
    rows, columns = linear_sum_assignment(sums, maximize=True)
    overlapping = sums[rows, columns] > 0
    rows, columns = rows[overlapping], columns[overlapping]
    paired = (has_true[:, rows] & has_guess[:, columns]).sum(1)
    count = has_true.sum(1) + has_guess.sum(1) - paired
    return float((iou[:, rows, columns].sum(1) / count.clip(min=1)).sum())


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
