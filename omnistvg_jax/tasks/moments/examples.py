"""From stored features and labels to the padded arrays of one example."""

import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax.ops import boxes
from omnistvg_jax.splits import Summary
from omnistvg_jax.structs import Batch, MomentInputs, MomentTargets, pad

_MOST_WINDOWS = 5
_BENCHMARK_TOKENS = 32


def inputs(clips: np.ndarray, words: np.ndarray, frames: int, tokens: int) -> MomentInputs:
    return MomentInputs(
        pad(clips, frames),
        np.arange(frames) < len(clips),
        pad(words, tokens),
        np.arange(tokens) < len(words),
    )


def spans(summary: Summary, clip_seconds: float) -> np.ndarray:
    """Returns [N, 2] starts and ends, as fractions of the time that the features cover."""
    return (np.reshape(summary["windows"], (-1, 2)) / (summary["length"] * clip_seconds)).clip(0, 1)


def cropped(summary: Summary, window: slice, clip_seconds: float) -> Summary:
    """Returns the labels of a part of the video that holds all its moments."""
    grades = [(clip - window.start, g) for clip, g in summary.get("grades", ())]
    length = window.stop - window.start
    return {
        "length": length,
        "windows": np.array(summary["windows"]) - window.start * clip_seconds,
        "grades": [(clip, grade) for clip, grade in grades if 0 <= clip < length],
    }


def targets(
    summary: Summary, config: ConfigDict, rng: np.random.Generator, frames: int
) -> MomentTargets:
    length, most = summary["length"], min(_MOST_WINDOWS, config.model.regions.count)
    windows = spans(summary, config.data.clip_seconds)
    relevant, grades = np.zeros(length, bool), np.zeros(length, np.float32)
    if rated := summary.get("grades"):
        clip_ids, values = np.array(rated).T
        relevant[clip_ids.astype(int)], grades[clip_ids.astype(int)] = True, values
    else:
        for start, end in (windows * length).round(4):
            first = min(int(start), length - 1)
            grades[first : max(int(end), first + 1)] = 1
            relevant[first : max(int(np.ceil(end)), first + 1)] = True
    inside, outside = np.flatnonzero(relevant if rated else grades), np.flatnonzero(~relevant)
    pairs = np.stack([rng.choice(inside, 2), rng.choice(outside if len(outside) else inside, 2)], 1)
    if not len(outside):
        pairs[:, 1] = pairs[:, 0]
    if rated:
        order = inside[np.argsort(grades[inside], kind="stable")]
        pairs[: 1 if len(outside) else 2] = order[-1], order[0]
    drawn = boxes.to_cxcywh(rng.permutation(windows)[:most]).astype(np.float32)
    return MomentTargets(
        spans=pad(drawn, most),
        span_mask=np.arange(most) < len(drawn),
        relevant=pad(relevant, frames),
        grades=pad(grades, frames),
        pairs=pairs.astype(np.int32),
    )


def noise(config: ConfigDict, rng: np.random.Generator, frames: int) -> Batch:
    """Returns a random example with two moments."""
    data = config.data
    clips = rng.normal(size=(frames, sum(data.video_widths))).astype(np.float16)
    words = rng.normal(size=(_BENCHMARK_TOKENS, data.sentence_width)).astype(np.float16)
    windows = np.sort(rng.random(4)).reshape(2, 2) * frames * data.clip_seconds
    labels = targets({"length": frames, "windows": windows}, config, rng, frames)
    return Batch(inputs(clips, words, frames, _BENCHMARK_TOKENS), labels)
