"""Scores two files, and says what can make the score mislead although both can be read."""

import collections
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from omnistvg_jax.core import limits, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.core.typed import validate
from omnistvg_jax.formats import annotations, queries
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.formats.queries import Query
from omnistvg_jax.language.positions import PositionBaseVotes
from omnistvg_jax.metrics import moments as moment_metrics
from omnistvg_jax.metrics import tubes as tube_metrics
from omnistvg_jax.pipelines.checks import pairing, tubes

T = TypeVar("T")
_log = logging.getLogger(__name__)


def score(annotations: Any, predictions: Any, protocol: str = "strict") -> dict[str, Any]:
    """Returns what `omnistvg score --json` prints. Bad input is a `ValueError`.

    Each is a path or its loaded JSON: a dict for tubes, or a list of the lines for moments.
    """
    validate("protocol", protocol, Literal[*tube_metrics.PROTOCOLS])
    with tempfile.TemporaryDirectory() as folder:
        truth = _as_file(annotations, pathlib.Path(folder, "annotations"))
        guess = _as_file(predictions, pathlib.Path(folder, "predictions"))
        try:
            return score_files(truth, guess, protocol)[0]
        except UserError as error:
            raise UserError(str(error).replace(folder + os.sep, "the loaded ")) from None


def _as_file(given: Any, stem: pathlib.Path) -> pathlib.Path:
    """So loaded JSON meets the same readers, with all their checks."""
    if isinstance(given, str | os.PathLike):
        return pathlib.Path(given).expanduser()
    lines, ending = (given, ".jsonl") if isinstance(given, list | tuple) else ([given], ".json")
    try:
        text = "\n".join(json.dumps(line, default=lambda array: array.tolist()) for line in lines)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"The {stem.name} must be a path, or JSON with arrays: {error}.") from error
    (path := stem.with_suffix(ending)).write_text(text)
    return path


def score_files(
    truth: pathlib.Path, guess: pathlib.Path, protocol: str
) -> tuple[dict[str, Any], str]:
    """Returns the scores, and their table."""
    with tempfile.TemporaryDirectory() as folder:
        truth = _seekable(truth, pathlib.Path(folder, "annotations"))
        return _of_files(truth, _seekable(guess, pathlib.Path(folder, "predictions")), protocol)


def _seekable(path: pathlib.Path, stem: pathlib.Path) -> pathlib.Path:
    """Copies a pipe, such as the shell's `<(...)`. Its content has to say what it is."""
    if not path.is_fifo():
        return path
    with path.open("rb") as pipe, stem.open("wb") as file:
        while chunk := pipe.read(2**20):
            file.write(chunk)
            limits.check(file.tell(), limits.TEXT_FILE_BYTES, "a pipe gave over {} bytes")
    return stem.rename(stem.with_suffix(".jsonl" if _has_qids(stem) else ".json"))


def _has_qids(path: pathlib.Path) -> bool:
    return '"qid"' in next(storage.read_text_chunks(path), "").lstrip().partition("\n")[0]


def _of_files(
    truth: pathlib.Path, guess: pathlib.Path, protocol: str
) -> tuple[dict[str, Any], str]:
    if not queries.is_json_lines(guess) and _has_qids(guess):
        raise UserError(f"{guess} holds moments, so its name has to end in .jsonl.")
    if queries.is_json_lines(guess) != queries.holds_queries(truth):
        kinds = ("moments", "tubes") if queries.is_json_lines(guess) else ("tubes", "moments")
        raise UserError(
            f"By its name, {guess} holds {kinds[0]}, but {truth} labels {kinds[1]}. Predictions of "
            "tubes end in .json, and those of moments in .jsonl."
        )
    if queries.is_json_lines(guess):
        asked, answers = queries.read_queries(truth), queries.read_answers(guess)
        with error_context(f"{guess} does not go with {truth}"):
            pairing.check_moments(asked, answers)
        _warn(asked, answers, _of_moments, "queries")
        if not (scores := moment_metrics.score(asked, answers)):
            raise UserError(f"{truth} has no 'relevant_windows' to score against.")
        return scores, moment_metrics.format_table(scores)
    truths, guesses = annotations.read_annotations(truth), annotations.read_predictions(guess)
    if not truths:
        raise UserError(f"{truth} holds no video.")
    with error_context(f"{guess} does not go with {truth}"):
        guesses = pairing.tubes(truths, guesses)
    _warn(truths, guesses, _of_tubes, "videos")
    if any(prediction.used_labels for prediction in guesses.values()):
        _log.warning("These predictions used the labels to choose their tubes (--as-published).")
    by_group = tube_metrics.score(truths, _counted_like(truths, guesses), protocol)
    return by_group, tube_metrics.format_table({protocol: by_group})


def _counted_like(
    truths: Mapping[str, Annotation], guesses: Mapping[str, Grounding]
) -> Mapping[str, Grounding]:
    """`ground` counts words from 0, whatever the annotations do."""
    theirs, ours = (
        PositionBaseVotes.count(tubes.labelled(side)).base for side in (truths, guesses)
    )
    if (theirs, ours) != (1, 0):
        return guesses
    return {key: guess.shifted(words=1) for key, guess in guesses.items()}


def _warn(
    truths: Mapping[str, T],
    guesses: Mapping[str, Grounding],
    faults: Callable[[T, Grounding], Iterator[tuple[str, str]]],
    kind: str,
) -> None:
    """`faults` yields a pair's kinds of fault with their details. Each kind is told once."""
    if missing := sorted(truths.keys() - guesses.keys()):
        _log.warning(
            f"{len(missing)} {kind} have no prediction and score zero, first {missing[0]!r}."
        )
    if spare := sorted(guesses.keys() - truths.keys()):
        _log.warning(f"{len(spare)} predictions are of {kind} not annotated, first {spare[0]!r}.")
    found = collections.defaultdict(list)
    for key in filter(guesses.__contains__, truths):
        for fault, detail in faults(truths[key], guesses[key]):
            found[fault].append(f"{key!r}: {detail}")
    for cases in found.values():
        _log.warning("%s", cases[0] + f" ({len(cases)} {kind} are like this.)" * (len(cases) > 1))


def _of_tubes(truth: Annotation, guess: Grounding) -> Iterator[tuple[str, str]]:
    if (guess.width, guess.height) != (truth.width, truth.height):
        sizes = f"{guess.width} x {guess.height}", f"{truth.width} x {truth.height}"
        yield "size", "the prediction's size is {}; its boxes are scaled to {}.".format(*sizes)
    if truth.num_frames and guess.num_frames and abs(truth.num_frames - guess.num_frames) > 2:
        counts = f"{guess.num_frames} frames and the annotation {truth.num_frames}"
        yield "count", f"the prediction has {counts}, so their numbers may not match."
    if guess.caption.lower().split() != truth.caption.lower().split():
        yield "caption", "the prediction is for another caption."
    for side, record in (("annotation", truth), ("prediction", guess)):
        if record.end < record.start or (record.end == record.start and record.tubes):
            span = f"'st_frame' {record.start + 1} is after 'end_frame' {record.end}"
            yield f"{side} span", f"the {side}'s span is inverted, and scores zero: {span}."
        for fault, problem in tubes.box_problems(record, None).items():
            if not problem.warning_kind:
                yield f"{side} {fault}", f"in the {side}: {problem.message}"
        yield from ((side + fault, f"in the {side}, {fault}.") for fault in record.mended)


def _of_moments(truth: Query, guess: Grounding) -> Iterator[tuple[str, str]]:
    if not len(truth.windows):
        yield "unlabelled", "there are no 'relevant_windows', so it is not scored."
    for side, windows in (("annotation", truth.windows), ("prediction", guess.moments[:, :2])):
        if (np.diff(windows) < 0).any():
            yield f"{side} span", f"a window of the {side} is inverted, and matches nothing."
    if len(guess.moments):
        if 0 < guess.moments[:, :2].max() <= 1 and truth.duration > 5:
            yield "normalised", "the predicted windows look normalised; times are seconds."
        if guess.moments[0, 0] > truth.duration:
            yield "late", f"the best window starts after the video's {truth.duration:g} s."
        if guess.moments[0, 2] < guess.moments[:, 2].max():
            yield "order", "the first predicted window, which R1 judges, has not the best score."
    yield from ((fault, f"{fault}.") for fault in (*truth.mended, *guess.mended))
