"""Turns a score for each sampled frame into spans of time."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from omnistvg_jax.models.zero_shot import motion
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS, Thresholds
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops import linking


def positive_spans(scores: np.ndarray, offset: int = 0) -> Iterator[range]:
    """Yields the span with the largest positive sum, then recurses on either side of it."""
    waiting = [range(len(scores))]
    while waiting:
        part = waiting.pop()
        if (values := scores[part.start : part.stop]).max(initial=0) > 0:
            start, last = linking.best_span(np.zeros((len(values), 2)), values)
            yield range(offset + part[start], offset + part[last] + 1)
            waiting += [part[:start], part[last + 1 :]]


def visibility(phrases: Sequence[PhraseDetections]) -> np.ndarray:
    """Returns logits [T, phrases], which are positive where the phrase's object is in view."""
    ratios = [p.frame_scores / (THRESHOLDS.visible_score * p.peak_score) for p in phrases]
    return np.log(np.stack(ratios, 1).clip(*THRESHOLDS.visibility_range))


def visible_spans(video: VideoFeatures, phrases: Sequence[PhraseDetections]) -> list[range]:
    """Returns where all the objects are in view or, if they never are together, where any is."""
    logits = visibility(phrases)
    scores = logits.min(1) if (logits.min(1) > 0).any() else logits.max(1)
    return [span for shot in video.shots for span in positive_spans(scores[shot], shot.start)]


def bridged_spans(video: VideoFeatures, phrases: Sequence[PhraseDetections]) -> list[range]:
    """Returns `visible_spans`, continued through faint detections and across missed ones."""
    is_seen = np.zeros(len(video.all_timesteps), bool)
    for span in visible_spans(video, phrases):
        is_seen[span] = True
    is_faint = np.all([p.frame_scores >= THRESHOLDS.faint_score * p.peak_score for p in phrases], 0)
    gap, found = np.ones(round(THRESHOLDS.missed_seconds * video.timesteps_per_second) + 1), []
    for shot in video.shots:
        seen = np.pad(is_seen[shot] | is_faint[shot], len(gap))
        labels, _ = ndimage.label(ndimage.binary_closing(seen, gap)[len(gap) : -len(gap)])
        found += [
            shot[part] for [part] in ndimage.find_objects(labels) if is_seen[shot[part]].any()
        ]
    return found


def event_spans(curve: np.ndarray, fps: float, rule: Thresholds = THRESHOLDS) -> list[range]:
    """Returns a span around each peak that stands out, the highest first, or else all the frames.

    A peak is measured against its own neighbourhood, so distant events do not affect it.
    """
    reach = round(rule.neighbourhood_seconds * fps)
    sigma = max(rule.smoothing_fraction * min(len(curve), reach), rule.smoothing_seconds * fps)
    smooth = ndimage.gaussian_filter1d(curve, sigma, mode="nearest")
    taken, found = np.zeros(len(curve), bool), []
    pause = np.ones(max(round(rule.event_pause_seconds * fps), 1), bool)
    for peak in _peaks(smooth):
        near = slice(first := max(peak - reach, 0), peak + reach + 1)
        background = np.quantile(smooth[near], rule.background_quantile)
        height, highest = smooth[peak] - background, smooth[near].max() - background
        if not taken[peak] and height >= max(rule.action_contrast, highest / 2):
            level = background + rule.event_level * height
            is_pause = ndimage.binary_opening(smooth[near] < level, pause)
            gains = np.where(taken[near] | is_pause, -np.inf, smooth[near] - level)
            found.append(_run_through(gains, peak - first, first))
            taken[found[-1]] = True
    return found or [range(len(curve))]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def action_logits(
    video: VideoFeatures, timesteps: range, sentence: str, objects: str
) -> np.ndarray:
    """Returns each frame's logit for the sentence, minus that for a list of its objects."""
    scorer, sigma = video.scorer, THRESHOLDS.smoothing_seconds * video.timesteps_per_second
    assert scorer
    frames = video.frame_embeddings.read(slice(timesteps.start, timesteps.stop))
    logits = [scorer.logits(frame, sentence) - scorer.logits(frame, objects) for frame in frames]
    return ndimage.gaussian_filter1d(np.array(logits), sigma, mode="nearest")


def action_spans(timesteps: range, logits: np.ndarray, fps: float) -> list[range]:
    """Returns where the action logits stand out, or all the frames if they are about equal."""
    return _split_at_pauses(logits - _half_height(logits.max(), logits), timesteps.start, fps)


def motion_spans(video: VideoFeatures, track: Track, still: bool) -> list[range]:
    """Returns where a track moves or, with `still`, where it rests. The list may be empty."""
    moving = motion.moving_probabilities(video, track)
    scores = np.nan_to_num(0.5 - moving if still else moving - 0.5, nan=0.5)
    return _split_at_pauses(scores, int(track.timesteps[0]), video.timesteps_per_second)


def peak_spans(scores: np.ndarray, radius: int) -> Iterator[tuple[range, float]]:
    """Yields a span around each local maximum, with its height, highest first and disjoint."""
    taken = np.zeros(len(scores), bool)
    for peak in _peaks(scores):
        if not taken[peak]:
            near = slice(first := max(peak - radius, 0), peak + radius + 1)
            level = _half_height(scores[peak], scores[near])
            gains = np.where(taken[near], -np.inf, scores[near] - level)
            taken[span := _run_through(gains, peak - first, first)] = True
            yield span, float(scores[peak])


def _peaks(scores: np.ndarray) -> list[int]:
    """Returns the local maxima, highest first."""
    padded = np.pad(scores, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((scores >= padded[:-2]) & (scores >= padded[2:]))
    return peaks[np.argsort(-scores[peaks], kind="stable")].tolist()


def _run_through(gains: np.ndarray, index: int, offset: int) -> range:
    """Returns the run with the largest sum among those that hold `index`."""
    sides = gains[:index][::-1], gains[index + 1 :]
    before, after = (int(np.hstack([0, side]).cumsum().argmax()) for side in sides)
    return range(offset + index - before, offset + index + after + 1)


def _half_height(peak: float, scores: np.ndarray) -> float:
    """Returns the level halfway from the background to a peak, or below both if it is noise."""
    background = float(np.quantile(scores, THRESHOLDS.background_quantile))
    contrast = THRESHOLDS.action_contrast
    return (peak + background) / 2 if peak - background > contrast else background - contrast


def _split_at_pauses(scores: np.ndarray, offset: int, fps: float) -> list[range]:
    """Returns `positive_spans`, except that no span bridges a long run of negative scores."""
    pause = np.ones(max(round(THRESHOLDS.pause_seconds * fps), 1), bool)
    labels, _ = ndimage.label(~ndimage.binary_opening(scores <= 0, pause))
    parts = (part for [part] in ndimage.find_objects(labels))
    return [span for part in parts for span in positive_spans(scores[part], offset + part.start)]
