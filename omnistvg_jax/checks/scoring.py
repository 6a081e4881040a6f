"""What can make a score mislead, although both files can be read."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from omnistvg_jax.annotations import Grounding
from omnistvg_jax.checks import tubes
from omnistvg_jax.queries import Answer, Query

T = TypeVar("T")
G = TypeVar("G")


def warnings(
    truths: Mapping[str, T],
    guesses: Mapping[str, G],
    faults: Callable[[T, G], Iterator[tuple[str, str]]],
    kind: str,
) -> Iterator[str]:
    """`faults` yields a pair's kinds of fault with their details. Each kind is told once."""
    if missing := sorted(truths.keys() - guesses.keys()):
        yield f"{len(missing)} {kind} have no prediction and score zero, first {missing[0]!r}."
    if spare := sorted(guesses.keys() - truths.keys()):
        yield f"{len(spare)} predictions are of {kind} not annotated, first {spare[0]!r}."
    found = collections.defaultdict(list)
    for key in filter(guesses.__contains__, truths):
        for fault, detail in faults(truths[key], guesses[key]):
            found[fault].append(f"{key!r}: {detail}")
    for cases in found.values():
        yield cases[0] + f" ({len(cases)} {kind} are like this.)" * (len(cases) > 1)


def of_tubes(truth: Grounding, guess: Grounding) -> Iterator[tuple[str, str]]:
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
            if not problem.mended:
                yield f"{side} {fault}", f"in the {side}: {problem.message}"
        yield from ((side + fault, f"in the {side}, {fault}.") for fault in record.mended)


def of_moments(truth: Query, guess: Answer) -> Iterator[tuple[str, str]]:
    if not len(truth.windows):
        yield "unlabelled", "there are no 'relevant_windows', so it is not scored."
    for side, windows in (("annotation", truth.windows), ("prediction", guess.windows[:, :2])):
        if (np.diff(windows) < 0).any():
            yield f"{side} span", f"a window of the {side} is inverted, and matches nothing."
    if len(guess.windows):
        if 0 < guess.windows[:, :2].max() <= 1 and truth.duration > 5:
            yield "normalised", "the predicted windows look normalised; times are seconds."
        if guess.windows[0, 2] < guess.windows[:, 2].max():
            yield "order", "the first predicted window, which R1 judges, has not the best score."
    yield from ((fault, f"{fault}.") for fault in (*truth.mended, *guess.mended))
