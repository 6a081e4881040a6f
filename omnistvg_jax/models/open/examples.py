"""Pads candidates and labels into the network's inputs and targets."""

from collections.abc import Mapping, Sequence

import numpy as np

from omnistvg_jax.core.arrays import Batch, pad
from omnistvg_jax.models.base import Rng
from omnistvg_jax.models.open import decoding
from omnistvg_jax.models.open.candidates import FRAME_FEATURES, TUBE_FEATURES, Candidates
from omnistvg_jax.networks.structs import CandidateInputs, CandidateTargets
from omnistvg_jax.pipelines.records import TubeLabels

_FAKE_WORDS = 30
_MAX_FEATURE = 12  # Tube features are clipped to this magnitude.


class WindowLabels(TubeLabels):
    part: slice  # The sampled frames that the labels cover.


def assign_queries(
    candidates: Candidates, window: range, num_queries: int
) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Gives a query to each of a window's first tubes.

    Returns those tubes, their rows in the window, and each row's (frame, query) in the inputs.
    """
    rows, row_tubes = candidates.rows_in(window)
    tubes, queries = np.unique(row_tubes, return_inverse=True)
    rows, queries = rows[queries < num_queries], queries[queries < num_queries]
    return tubes[:num_queries], rows, (candidates.timesteps[rows] - window.start, queries)


def inputs(
    candidates: Candidates, part: slice, frames: int, queries: int, words: int
) -> CandidateInputs:
    """Returns the inputs for a window, padded to those numbers of frames, queries and words."""
    window, prior = range(len(candidates))[part], decoding.prior_logits(candidates)
    tubes, rows, cells = assign_queries(candidates, window, queries)

    def scatter(values: np.ndarray) -> np.ndarray:
        grid = np.zeros((frames, queries, *values.shape[1:]), values.dtype)
        grid[cells] = values[rows]
        return grid

    heads, phrases = [phrase.position for phrase in candidates.phrases], candidates.word_phrases
    columns = candidates.tube_features[tubes], candidates.choice_logits[tubes, :, None]
    features = np.zeros((queries, words, len(TUBE_FEATURES) + 1), np.float32)
    features[: len(tubes), heads] = np.concatenate(columns, -1).clip(-_MAX_FEATURE, _MAX_FEATURE)
    positions = np.arange(len(phrases))
    roles = np.isin(positions, heads), phrases >= 0, phrases == 0
    return CandidateInputs(
        keys=scatter(candidates.keys),
        offsets=scatter(candidates.offsets),
        boxes_cxcywh=scatter(candidates.boxes_cxcywh),
        box_mask=scatter(np.ones(len(candidates.timesteps), bool)),
        scenes=pad(candidates.scenes[part], frames),
        frame_features=pad(candidates.frame_features[part], frames),
        frame_mask=np.arange(frames) < len(window),
        words=pad(candidates.words, words),
        roles=pad(np.stack(roles, -1).astype(np.float32), words),
        phrases=pad(np.where(phrases < 0, -1 - positions, phrases).astype(np.int32), words),
        word_mask=np.arange(words) < len(positions),
        tube_features=features,
        presence=pad(prior.presence[tubes], queries, words),
        choice=pad(prior.choice[tubes], queries, words),
        inside=pad(prior.inside[part], frames),
        chance=prior.chance[0],
        has_chance=np.array(bool(candidates.verdict)),
        subject=np.array(candidates.subject),
    )


def supervised_words(candidates: Candidates, labels: TubeLabels, labelled: str) -> np.ndarray:
    """Returns a mask [L] of the words for which the labels say which tubes they do not name.

    Only `data.labelled=all` implies that a named object without a label is absent.
    """
    phrases = candidates.word_phrases
    if candidates.subject or labelled == "all":
        return np.full(len(phrases), not candidates.subject)
    return (phrases < 0) | np.isin(phrases, phrases[list(labels.positions)])


def subject_mask(positions: Sequence[int], subject: int) -> np.ndarray:
    """Marks the labels at the subject's head noun, or all if none is, as in VidSTG's files."""
    return np.equal(positions, subject) | (subject not in positions)


def targets(
    candidates: Candidates, labels: TubeLabels, frames: int, queries: int, word_mask: np.ndarray
) -> CandidateTargets:
    words, box_mask = np.array(labels.positions, np.int32), labels.box_mask
    if candidates.subject:
        words[:] = subject = candidates.phrases[0].position
        box_mask = box_mask & subject_mask(labels.positions, subject)
    kept = np.argsort(-box_mask.sum(0), kind="stable")[:queries]
    return CandidateTargets(
        boxes_cxcywh=pad(labels.boxes_cxcywh[:, kept], frames, queries),
        box_mask=pad(box_mask[:, kept], frames, queries),
        classes=pad(words[kept], queries),
        span=labels.span,
        supervised_words=word_mask,
    )


def fake_example(rng: Rng, frames: int, queries: int, widths: Mapping[str, int]) -> Batch:
    """Returns a random example in which the first three tubes are labelled."""
    words, cells = _FAKE_WORDS, (frames, queries)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    cxcywh = rng.uniform(0.2, 0.6, (*cells, 4)).astype(np.float32)
    fake_inputs = CandidateInputs(
        keys=normal(*cells, widths["keys"]).astype(np.float16) / 16,
        offsets=normal(*cells),
        boxes_cxcywh=cxcywh,
        box_mask=np.ones(cells, bool),
        scenes=normal(frames, widths["scenes"]).astype(np.float16),
        frame_features=normal(frames, len(FRAME_FEATURES)),
        frame_mask=np.ones(frames, bool),
        words=normal(words, widths["words"]).astype(np.float16) / 16,
        roles=rng.integers(2, size=(words, 3)).astype(np.float32),
        phrases=np.arange(words, dtype=np.int32) // 3,
        word_mask=np.ones(words, bool),
        tube_features=normal(queries, words, len(TUBE_FEATURES) + 1),
        presence=normal(queries, words),
        choice=normal(queries, words),
        inside=normal(frames),
        chance=np.float32(0),
        has_chance=np.array(True),
        subject=np.array(False),
    )
    fake_targets = CandidateTargets(
        boxes_cxcywh=cxcywh * np.float32(1.1),
        box_mask=np.broadcast_to(np.arange(queries) < 3, cells),
        classes=np.arange(queries, dtype=np.int32) % words,
        span=np.array([frames // 4, (3 * frames - 1) // 4], np.int32),
        supervised_words=np.ones(words, bool),
    )
    return Batch(fake_inputs, fake_targets)
