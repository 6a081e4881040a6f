"""Pairs predicted masks with annotated ones, in the layouts of DAVIS, Ref-DAVIS and MeViS."""

import functools
import logging
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core import json_stream
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import coco, davis
from omnistvg_jax.metrics import masks as mask_metrics

_log = logging.getLogger(__name__)
_EXPRESSIONS, _MEVIS_MASKS = "meta_expressions.json", "mask_dict.json"
ScoredObjects = Iterator[tuple[str, np.ndarray | None, int]]  # Name, [frames, 2] or None, frames.


def score(labels: pathlib.Path, predictions: pathlib.Path) -> dict[str, Any]:
    """`labels` is a `meta_expressions.json`, or DAVIS's folder, its annotations or a sequence."""
    if not predictions.is_dir():
        raise UserError(f"{predictions} is not a folder of masks.")
    if labels.is_dir():
        if (labels / _EXPRESSIONS).is_file() and any(predictions.glob("*/*/*.png")):
            labels /= _EXPRESSIONS
    elif not davis.holds_expressions(labels):
        raise UserError(
            f"{predictions} holds masks, so {labels} must be a folder or {_EXPRESSIONS}."
        )
    scored = list((_sequences if labels.is_dir() else _expressions)(labels, predictions))
    if len(missing := [name for name, scores, _ in scored if scores is None]) == len(scored):
        raise UserError(f"{predictions} has no masks for anything that {labels} annotates.")
    if missing:
        _log.warning("%d objects have no masks and score zero, first %r.", len(missing), missing[0])
    return mask_metrics.summarise({n: np.zeros((k, 2)) if s is None else s for n, s, k in scored})


def _annotations(folder: pathlib.Path) -> pathlib.Path:
    for name in ("Annotations", "480p"):
        folder = folder / name if (folder / name).is_dir() else folder
    return folder


def _sequences(labels: pathlib.Path, predictions: pathlib.Path) -> ScoredObjects:
    """DAVIS's semi-supervised protocol, which leaves out the first and the last frame."""
    labels = _annotations(labels)
    for sequence in [labels] if davis.frame_files(labels) else sorted(labels.glob("[!.]*/")):
        if not (truths := davis.frame_files(sequence)):
            continue
        if len(truths) < 3:
            raise UserError(f"{sequence} needs three frames, as the first and last are left out.")
        is_direct = sequence == labels and davis.frame_files(predictions)
        folder = predictions if is_direct else predictions / sequence.resolve().name
        numbers = np.setdiff1d(davis.read(next(iter(truths.values()))), [0]).tolist()
        names, files = list(truths)[1:-1], davis.frame_files(folder)
        scores = np.zeros((len(numbers), len(names), 2))
        for index, name in enumerate(names if files else ()):
            indices = _read_like(truth := davis.read(truths[name]), folder, files, name)
            if (unknown := indices.max()) > max(numbers, default=0):
                raise UserError(f"{files[name]} has the object {unknown}, which is not annotated.")
            for row, number in enumerate(numbers):
                scores[row, index] = _compare(truth == number, indices == number)
        for number, rows in zip(numbers, scores, strict=True):
            yield f"{sequence.resolve().name}_{number}", rows if files else None, len(names)


def _expressions(labels: pathlib.Path, predictions: pathlib.Path) -> ScoredObjects:
    """The referring protocol: each sentence has a folder, and every frame is scored."""
    truth_of = _truth_reader(labels.parent)
    for one in davis.read_expressions(labels):
        files = davis.frame_files(folder := predictions / one.video / one.key)
        rows = []
        for index, name in enumerate(one.frames if files else ()):
            if (truth := truth_of(one, index)) is None:
                truth = np.zeros(_read_like(None, folder, files, name).shape, bool)
            rows.append(_compare(truth, _read_like(truth, folder, files, name) > 0))
        yield f"{one.video}/{one.key}", np.array(rows) if rows else None, len(one.frames) or 1


def _truth_reader(root: pathlib.Path) -> Callable[[davis.Expression, int], np.ndarray | None]:
    """The function returns the union of an expression's objects in a frame, or None for none."""
    run_lengths = functools.cache(
        lambda: dict(json_stream.members(root / _MEVIS_MASKS, "IDs to masks"))
    )

    def read(one: davis.Expression, index: int) -> np.ndarray | None:
        if (root / _MEVIS_MASKS).is_file():
            try:
                codes = [run_lengths()[key][index] for key in one.annotation_ids]
            except (LookupError, TypeError) as error:
                name = f"{one.video}/{one.key}"
                raise UserError(f"{root / _MEVIS_MASKS} lacks the masks of {name}.") from error
            masks = list(map(coco.decode_mask, filter(None, codes)))
            return np.any(masks, 0) if masks else None
        if not one.object_ids:
            raise UserError(f"{one.video}/{one.key} has no 'obj_id', so it cannot be scored.")
        path = _annotations(root) / one.video / f"{one.frames[index]}.png"
        if not path.is_file():
            raise UserError(f"{path} is missing, and there is no {_MEVIS_MASKS} in {root}.")
        return np.isin(davis.read(path), one.object_ids)

    return read


def _read_like(
    truth: np.ndarray | None, folder: pathlib.Path, files: dict[str, pathlib.Path], name: str
) -> np.ndarray:
    if name not in files:
        raise UserError(f"{folder} has no {name}.png. Every scored frame needs a mask.")
    indices = davis.read(files[name])
    if truth is not None and indices.shape != truth.shape:
        sizes = ("{1} x {0}".format(*array.shape) for array in (indices, truth))
        raise UserError("{} is {}, but its annotation is {}.".format(files[name], *sizes))
    return indices


def _compare(truth: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    return mask_metrics.region_similarity(truth, mask), mask_metrics.contour_accuracy(truth, mask)
