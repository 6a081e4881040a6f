"""From a score for each sample to the stretches in which something holds."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from omnistvg_jax.models.zero_shot import motion
from omnistvg_jax.models.zero_shot.search import Search
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops import linking
from omnistvg_jax.ops.tracking import Track

_IN_VIEW = 0.25  # The share of its peak score at which an object counts as in view.
_STEADYING_SECONDS = 0.5  # Or one odd picture would be the peak by which all are judged.
_PAUSE_SECONDS = 1.5
# In logits: how far a picture's likeness to an action varies while that action goes on.
_WAVERING = 1.0


def runs(evidence: np.ndarray, first: int = 0) -> Iterator[range]:
    """Yields the run of samples with the most evidence, and then the like on either side of it."""
    waiting = [range(len(evidence))]
    while waiting:
        part = waiting.pop()
        if (own := evidence[part.start : part.stop]).max(initial=0) > 0:
            start, last = linking.best_span(np.zeros((len(own), 2)), own)
            yield range(first + part[start], first + part[last] + 1)
            waiting += [part[:start], part[last + 1 :]]


def _episodes(evidence: np.ndarray, first: int, rate: float) -> list[range]:
    """Returns `runs`, but a pause always parts two, however long they are."""
    pause = np.ones(max(round(_PAUSE_SECONDS * rate), 1), bool)
    parts, _ = ndimage.label(~ndimage.binary_opening(evidence <= 0, pause))
    return [
        run
        for [part] in ndimage.find_objects(parts)
        for run in runs(evidence[part], first + part.start)
    ]


def visible(searches: Sequence[Search]) -> np.ndarray:
    """Returns [T, searches], above 0 where the object is seen."""
    strengths = np.stack([search.peaks / (_IN_VIEW * search.typical) for search in searches], 1)
    return np.log(strengths.clip(0.3, 2))


def in_view(footage: VideoFeatures, searches: Sequence[Search]) -> list[range]:
    """Returns where all the objects are seen or, if they never are together, where any is."""
    each = visible(searches)
    together = each.min(1) if (each.min(1) > 0).any() else each.max(1)
    return [run for s in footage.shots for run in runs(together[s.start : s.stop], s.start)]


def likeness(footage: VideoFeatures, samples: range, sentence: str, neutral: str) -> np.ndarray:
    """Returns how much better the sentence fits each picture than its bare objects do."""
    scorer = footage.scorer
    assert scorer
    pictures = footage.embeddings.read(slice(samples.start, samples.stop))
    each = [scorer.logits(p, sentence) - scorer.logits(p, neutral) for p in pictures]
    return ndimage.gaussian_filter1d(
        np.array(each), _STEADYING_SECONDS * footage.rate, mode="nearest"
    )


def action_spans(samples: range, scores: np.ndarray, rate: float) -> list[range]:
    """Returns where the pictures look most like the action; all of them if they look alike."""
    return _episodes(scores - _line(scores.max(), scores), samples.start, rate)


def peak_spans(scores: np.ndarray, reach: int) -> Iterator[tuple[range, float]]:
    """Yields a stretch around each peak, and its height, highest first. No two overlap."""
    beside, taken = np.pad(scores, 1, constant_values=-np.inf), np.zeros(len(scores), bool)
    peaks = np.flatnonzero((scores >= beside[:-2]) & (scores >= beside[2:]))
    for peak in map(int, peaks[np.argsort(-scores[peaks], kind="stable")]):
        if not taken[peak]:
            near = slice(first := max(peak - reach, 0), peak + reach + 1)
            gains = np.where(taken[near], -np.inf, scores[near] - _line(scores[peak], scores[near]))
            sides = gains[: peak - first][::-1], gains[peak - first + 1 :]
            before, after = (int(np.hstack([0, side]).cumsum().argmax()) for side in sides)
            taken[peak - before : peak + after + 1] = True
            yield range(peak - before, peak + after + 1), float(scores[peak])


def _line(peak: float, scores: np.ndarray) -> float:
    """Returns half of a peak's height above the background. A mere ripple takes that in too."""
    background = float(np.quantile(scores, 0.25))
    return (peak + background) / 2 if peak - background > _WAVERING else background - _WAVERING


def moving(footage: VideoFeatures, track: Track, still: bool) -> list[range]:
    """Returns where a track moves, or where it does not. There may be no such stretch."""
    chances = motion.moving(footage, track)
    evidence = np.nan_to_num(0.5 - chances if still else chances - 0.5, nan=0.5)
    return _episodes(evidence, track.samples[0], footage.rate)
