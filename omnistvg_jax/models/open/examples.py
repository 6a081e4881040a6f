"""The padded inputs and targets of one example, and an example of noise."""

from collections.abc import Mapping

import numpy as np

from omnistvg_jax.core.arrays import Batch, pad
from omnistvg_jax.models.base import Rng
from omnistvg_jax.models.open import decoding
from omnistvg_jax.models.open.candidates import FRAME_EVIDENCE, TUBE_EVIDENCE, Candidates
from omnistvg_jax.networks.structs import CandidateInputs, CandidateTargets
from omnistvg_jax.pipelines.records import TubeLabels

_BENCHMARK_WORDS = 30
_LARGEST = 12  # Of any evidence.


class WindowLabels(TubeLabels):
    part: slice  # The samples that they are of.


def places(found: Candidates, part: range, queries: int) -> tuple[np.ndarray, np.ndarray, tuple]:
    """Returns the tubes that a pass sees, their rows, and each row's frame and query."""
    tubes = found.seen(part)[:queries]
    own = [np.r_[found.rows(tube, part)] for tube in tubes]
    rows = np.concatenate([np.zeros(0, int), *own])
    columns = np.repeat(np.arange(len(tubes)), list(map(len, own)))
    return tubes, rows, (found.samples[rows] - part.start, columns)


def inputs(
    found: Candidates, part: slice, frames: int, queries: int, words: int
) -> CandidateInputs:
    samples, prior = range(len(found))[part], decoding.priors(found)
    tubes, rows, cells = places(found, samples, queries)

    def spread(values: np.ndarray) -> np.ndarray:
        grid = np.zeros((frames, queries, *values.shape[1:]), values.dtype)
        grid[cells] = values[rows]
        return grid

    heads, every = [phrase.position for phrase in found.phrases], np.arange(len(found.words))
    evidence = np.zeros((queries, words, len(TUBE_EVIDENCE) + 1), np.float32)
    clues = np.concatenate([found.tube_evidence[tubes], found.worth[tubes, :, None]], -1)
    evidence[: len(tubes), heads] = clues.clip(-_LARGEST, _LARGEST)
    roles = np.isin(every, heads), found.owned >= 0, found.owned == 0
    return CandidateInputs(
        keys=spread(found.keys),
        offsets=spread(found.offsets),
        boxes_cxcywh=spread(found.boxes_cxcywh),
        box_mask=spread(np.ones(len(found.samples), bool)),
        scenes=pad(found.scenes[part], frames),
        frame_features=pad(found.frame_evidence[part], frames),
        frame_mask=np.arange(frames) < len(samples),
        words=pad(found.words, words),
        roles=pad(np.stack(roles, -1).astype(np.float32), words),
        phrases=pad(np.where(found.owned < 0, -1 - every, found.owned).astype(np.int32), words),
        word_mask=np.arange(words) < len(every),
        tube_features=evidence,
        presence=pad(prior.presence[tubes], queries, words),
        choice=pad(prior.choice[tubes], queries, words),
        inside=pad(prior.inside[part], frames),
        subject=np.array(found.subject),
    )


def judged(found: Candidates, labels: TubeLabels, labelled: str) -> np.ndarray:
    """Returns [L], true for the words of which the labels tell what they name and what not.

    Only `data.labelled=all` says that an object which is named but has no label is absent.
    """
    if found.subject or labelled == "all":
        return np.full(len(found.words), not found.subject)
    return (found.owned < 0) | np.isin(found.owned, found.owned[list(labels.positions)])


def targets(
    found: Candidates, labels: TubeLabels, frames: int, queries: int, judged_words: np.ndarray
) -> CandidateTargets:
    words, seen = np.array(labels.positions, np.int32), labels.box_mask
    if found.subject:  # Such data sets put any word's number.
        subject = found.phrases[0].position
        seen = seen & ((words == subject) | (subject not in words))
        words[:] = subject
    kept = np.argsort(-seen.sum(0), kind="stable")[:queries]
    return CandidateTargets(
        boxes_cxcywh=pad(labels.boxes_cxcywh[:, kept], frames, queries),
        box_mask=pad(seen[:, kept], frames, queries),
        classes=pad(words[kept], queries),
        span=labels.span,
        supervised_words=judged_words,
    )


def noise(rng: Rng, frames: int, queries: int, widths: Mapping[str, int]) -> Batch:
    """Returns a random example in which the first three tubes are named."""
    words, cells = _BENCHMARK_WORDS, (frames, queries)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    cxcywh = rng.uniform(0.2, 0.6, (*cells, 4)).astype(np.float32)
    given = CandidateInputs(
        keys=normal(*cells, widths["keys"]).astype(np.float16) / 16,
        offsets=normal(*cells),
        boxes_cxcywh=cxcywh,
        box_mask=np.ones(cells, bool),
        scenes=normal(frames, widths["scenes"]).astype(np.float16),
        frame_features=normal(frames, len(FRAME_EVIDENCE)),
        frame_mask=np.ones(frames, bool),
        words=normal(words, widths["words"]).astype(np.float16) / 16,
        roles=rng.integers(2, size=(words, 3)).astype(np.float32),
        phrases=np.arange(words, dtype=np.int32) // 3,
        word_mask=np.ones(words, bool),
        tube_features=normal(queries, words, len(TUBE_EVIDENCE) + 1),
        presence=normal(queries, words),
        choice=normal(queries, words),
        inside=normal(frames),
        subject=np.array(False),
    )
    named = CandidateTargets(
        boxes_cxcywh=cxcywh * np.float32(1.1),
        box_mask=np.broadcast_to(np.arange(queries) < 3, cells),
        classes=np.arange(queries, dtype=np.int32) % words,
        span=np.array([frames // 4, (3 * frames - 1) // 4], np.int32),
        supervised_words=np.ones(words, bool),
    )
    return Batch(given, named)
