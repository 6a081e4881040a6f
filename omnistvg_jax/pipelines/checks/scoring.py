"""Scores predictions against annotations, and warns of anything that makes the score misleading."""

import collections
import logging
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from omnistvg_jax.core import limits, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.core.typed import validate
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.language.positions import PositionBaseVotes
from omnistvg_jax.metrics import masks as mask_metrics
from omnistvg_jax.metrics import moments as moment_metrics
from omnistvg_jax.metrics import tubes as tube_metrics
from omnistvg_jax.pipelines.checks import mask_scoring, pairing, tubes

T = TypeVar("T")
_log = logging.getLogger(__name__)


class _Input(NamedTuple):
    name: str
    content: Any  # A path, or loaded JSON.

    def read(self, read_file: Callable[[pathlib.Path], T], parse: Callable[..., T]) -> T:
        if isinstance(self.content, pathlib.Path):
            return read_file(self.content)
        if isinstance(self.content, dict):
            return parse(self.content.items(), self.name)
        return parse((f"{self.name}, line {n}", line) for n, line in enumerate(self.content, 1))

    def holds_moments(self, check_file: Callable[[pathlib.Path], bool]) -> bool:
        is_path = isinstance(self.content, pathlib.Path)
        return check_file(self.content) if is_path else isinstance(self.content, list)


def score(annotations: Any, predictions: Any, protocol: str = "strict") -> dict[str, Any]:
    """Returns what `omnistvg score --json` prints. Bad input raises a `ValueError`.

    Each input is a path or its loaded JSON: a dict for tubes, or a list of the lines for moments.
    Masks are folders.
    """
    return score_files(annotations, predictions, protocol)[0]


def score_files(labels: Any, predictions: Any, protocol: str) -> tuple[dict[str, Any], str]:
    """Like `score`, but also returns the scores as a table."""
    validate("protocol", protocol, Literal[*tube_metrics.PROTOCOLS])
    with tempfile.TemporaryDirectory() as folder:
        gt, pred = _open(labels, "annotations", folder), _open(predictions, "predictions", folder)
        paths = [x for x in (gt.content, pred.content) if isinstance(x, pathlib.Path)]
        if len(paths) == 2 and any(path.is_dir() for path in paths):
            scores = mask_scoring.score(*paths)
            return scores, mask_metrics.format_table(scores)
        is_moments = pred.holds_moments(queries.is_json_lines)
        if not is_moments and pred.holds_moments(_starts_with_qid):
            raise UserError(f"{pred.name} holds moments, so its name has to end in .jsonl.")
        if is_moments != gt.holds_moments(queries.holds_queries):
            kinds = ("moments", "tubes") if is_moments else ("tubes", "moments")
            raise UserError(
                f"{pred.name} holds {kinds[0]}, but {gt.name} labels {kinds[1]}. Predictions of "
                "tubes end in .json, and those of moments in .jsonl."
            )
        return _score_moments(gt, pred) if is_moments else _score_tubes(gt, pred, protocol)


def _open(source: Any, name: str, temporary_dir: str) -> _Input:
    if isinstance(source, Mapping | list | tuple):
        return _Input(f"the loaded {name}", _with_lists(source))
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"The {name} must be a path, a dict or a list, not {source!r:.60}.")
    if not (path := pathlib.Path(source).expanduser()).is_fifo():
        return _Input(str(path), path)
    # A pipe, such as the shell's `<(...)`, can be read only once and has no extension.
    with path.open("rb") as pipe, (copy := pathlib.Path(temporary_dir, name)).open("wb") as file:
        while chunk := pipe.read(2**20):
            file.write(chunk)
            limits.check(file.tell(), limits.TEXT_FILE_BYTES, "a pipe gave over {} bytes")
    extension = ".jsonl" if _starts_with_qid(copy) else ".json"
    return _Input(str(path), copy.rename(copy.with_suffix(extension)))


def _with_lists(value: Any) -> Any:
    """Replaces arrays and tuples by lists, which is what the parsers expect of JSON."""
    if isinstance(value, Mapping):
        return {str(key): _with_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_lists, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _starts_with_qid(path: pathlib.Path) -> bool:
    return '"qid"' in next(storage.read_text_chunks(path), "").lstrip().partition("\n")[0]


def _score_moments(gt: _Input, pred: _Input) -> tuple[dict[str, Any], str]:
    labels = gt.read(queries.read_queries, queries.parse_queries)
    predictions = pred.read(queries.read_answers, queries.parse_answers)
    with error_context(f"{pred.name} does not go with {gt.name}"):
        pairing.check_moments(labels, predictions)
    _log_warnings(labels, predictions, _moment_warnings, "queries")
    if not (scores := moment_metrics.score(labels, predictions)):
        raise UserError(f"{gt.name} has no 'relevant_windows' to score against.")
    return scores, moment_metrics.format_table(scores)


def _score_tubes(gt: _Input, pred: _Input, protocol: str) -> tuple[dict[str, Any], str]:
    labels = gt.read(annotations.read_annotations, annotations.parse_annotations)
    predictions = pred.read(annotations.read_predictions, annotations.parse_predictions)
    if not labels:
        raise UserError(f"{gt.name} holds no video.")
    with error_context(f"{pred.name} does not go with {gt.name}"):
        predictions = pairing.pair_tubes(labels, predictions)
    _log_warnings(labels, predictions, _tube_warnings, "videos")
    if any(prediction.used_labels for prediction in predictions.values()):
        _log.warning("These predictions used the labels to choose their tubes (--as-published).")
    # `ground` counts words from 0. That matters only to word accuracy, if the labels count from 1.
    if (
        protocol == "strict"
        and any(map(tube_metrics.has_several_words, labels.values()))
        and PositionBaseVotes.count(tubes.labelled_captions(labels)).base == 1
        and PositionBaseVotes.count(tubes.labelled_captions(predictions)).base == 0
    ):
        predictions = {key: prediction.shifted(words=1) for key, prediction in predictions.items()}
    scores = tube_metrics.score(labels, predictions, protocol)
    return scores, tube_metrics.format_table({protocol: scores})


def _log_warnings(
    labels: Mapping[str, T],
    predictions: Mapping[str, Grounding],
    find_warnings: Callable[[T, Grounding], Iterator[tuple[str, str]]],
    unit: str,
) -> None:
    """Logs one example of each kind of warning. `find_warnings` yields (kind, message)."""
    if keys := sorted(labels.keys() - predictions.keys()):
        _log.warning(f"{len(keys)} {unit} have no prediction and score zero, first {keys[0]!r}.")
    if keys := sorted(predictions.keys() - labels.keys()):
        _log.warning(f"{len(keys)} predictions are of {unit} not annotated, first {keys[0]!r}.")
    by_kind = collections.defaultdict(list)
    for key in filter(predictions.__contains__, labels):
        for kind, message in find_warnings(labels[key], predictions[key]):
            by_kind[kind].append(f"{key!r}: {message}")
    for cases in by_kind.values():
        _log.warning("%s", cases[0] + f" ({len(cases)} {unit} are like this.)" * (len(cases) > 1))


def _tube_warnings(gt: Annotation, pred: Grounding) -> Iterator[tuple[str, str]]:
    if (pred.width, pred.height) != (gt.width, gt.height):
        sizes = f"{pred.width} x {pred.height}", f"{gt.width} x {gt.height}"
        yield "size", "the prediction's size is {}; its boxes are scaled to {}.".format(*sizes)
    if gt.num_frames and pred.num_frames and abs(gt.num_frames - pred.num_frames) > 2:
        counts = f"{pred.num_frames} frames and the annotation {gt.num_frames}"
        yield "count", f"the prediction has {counts}, so their numbers may not match."
    if pred.caption.lower().split() != gt.caption.lower().split():
        yield "caption", "the prediction is for another caption."
    for side, record in (("annotation", gt), ("prediction", pred)):
        if record.end < record.start or (record.end == record.start and record.tubes):
            span = f"'st_frame' {record.start + 1} is after 'end_frame' {record.end}"
            yield f"{side} span", f"the {side}'s span is inverted, and scores zero: {span}."
        for kind, problem in tubes.box_problems(record, None).items():
            if not problem.warning_kind:
                yield f"{side} {kind}", f"in the {side}: {problem.message}"
        yield from ((side + warning, f"in the {side}, {warning}.") for warning in record.warnings)


def _moment_warnings(gt: queries.Query, pred: Grounding) -> Iterator[tuple[str, str]]:
    if not len(gt.windows):
        yield "unlabelled", "there are no 'relevant_windows', so it is not scored."
    for side, windows in (("annotation", gt.windows), ("prediction", pred.moments[:, :2])):
        if (np.diff(windows) < 0).any():
            yield f"{side} span", f"a window of the {side} is inverted, and matches nothing."
    if len(pred.moments):
        if 0 < pred.moments[:, :2].max() <= 1 and gt.duration > 5:
            yield "normalised", "the predicted windows look normalised; times are seconds."
        if pred.moments[0, 0] > gt.duration:
            yield "late", f"the best window starts after the video's {gt.duration:g} s."
        if pred.moments[0, 2] < pred.moments[:, 2].max():
            yield "order", "the first predicted window, which R1 judges, has not the best score."
    yield from ((warning, f"{warning}.") for warning in (*gt.warnings, *pred.warnings))
