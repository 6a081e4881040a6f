"""Checks one stretch of a video: first on its likeliest frames, and then by grounding it."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.formats.grounding import FrameOccurrence
from omnistvg_jax.formats.search_index import IndexEntry
from omnistvg_jax.inference.library import Library
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import parser
from omnistvg_jax.media import cutting, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.reviewing.stretches import EXAMINED_SECONDS, Stretch

_SCREENED_FRAMES = 2  # Of a stretch with movement, one from each half. A still stretch gets one.
# One frame of a movement is weak evidence, so it needs only this much of the threshold.
_SCREENING_FRACTION = 1 / 3
_ORDER_SECONDS = 10.0  # "A, then B" may lie across two stretches, so each is widened by this much.


class Finding(NamedTuple):
    """An occurrence in one stretch. All frame numbers are those of the whole video."""

    occurrence: FrameOccurrence
    examined: range  # The frames that were grounded.
    frames: range  # Those of the occurrence, or all those of a still stretch.
    is_still: bool


class StretchChecker:
    """Checks the stretches of one video. Consecutive calls for one stretch share its features."""

    def __init__(
        self, library: Library, video: Video, entry: IndexEntry, threshold: float, thorough: bool
    ) -> None:
        self._engine, self._scorer = library._engine, library._scorer
        self._video, self._entry = video, entry
        self._threshold, self._thorough = threshold, thorough
        self._sampled = sampling.frames_at_rate(video, library._engine_fps)
        self._encoded = functools.lru_cache(2 * _SCREENED_FRAMES + 1)(
            lambda part, encode=self._engine.encode_video: encode(video.part(part), limits.FRAMES)
        )

    def check(self, stretch: Stretch, sentence: str) -> list[Finding]:
        frames = range(*self._entry.frames[[stretch.start, stretch.stop]].tolist())
        parsed = parser.parse_sentence(sentence, verified=True)
        likeliest = list(self._likeliest_frames(stretch, parsed))
        if stretch.is_still or not self._thorough:
            question = _one_frame_form(sentence, parsed)
            least = self._threshold * (1 if stretch.is_still else _SCREENING_FRACTION)
            if not any(self._ground(range(n, n + 1), question, least) for n in likeliest):
                return []
        if stretch.is_still:
            one_frame = range(likeliest[0], likeliest[0] + 1)
            near = cutting.with_margin(self._video, one_frame, EXAMINED_SECONDS / 2)
            part = range(max(near.start, frames.start), min(near.stop, frames.stop))
            best = self._ground(part, sentence, self._threshold)[:1]
            return [Finding(one, part, frames, is_still=True) for one in best]
        part = cutting.with_margin(self._video, frames, _ORDER_SECONDS * bool(parsed.order))
        found = self._ground(part, sentence, self._threshold)
        return [Finding(one, part, range(one.start, one.end), is_still=False) for one in found]

    def _likeliest_frames(self, stretch: Stretch, parsed: parser.ParsedSentence) -> Iterator[int]:
        """Yields the frames that the index scores highest, each moved to a sampled one."""
        features = self._entry.features[stretch.start : stretch.stop]
        logits = self._scorer.logits(features, parsed.event)
        subject = self._scorer.logits(features, f"a {parsed.mentions[0].noun or 'thing'}")
        logits = logits - THRESHOLDS.subject_weight * subject
        count = 1 if stretch.is_still else min(_SCREENED_FRAMES, len(logits))
        parts = np.array_split(np.arange(len(logits)), count)
        for row in sorted((p[logits[p].argmax()] for p in parts), key=lambda row: -logits[row]):
            first, stop = self._entry.frames[stretch.start + row :][:2]
            inside = self._sampled[slice(*self._sampled.searchsorted([first, stop]))]
            yield int(inside[len(inside) // 2] if len(inside) else first)

    def _ground(self, part: range, sentence: str, threshold: float) -> tuple[FrameOccurrence, ...]:
        runner = Runner(self._engine, DecodeOptions(threshold=threshold))
        return runner.on_encoded(self._video, part, self._encoded(part), sentence)[1].occurrences


def _one_frame_form(sentence: str, parsed: parser.ParsedSentence) -> str:
    """Returns the sentence or, if no single frame could show all of it, only its subject."""
    actions = [claim for claim in parsed.claims if claim.kind == "action"]
    if len(actions) > 1 or parsed.order:
        return f"[{parsed.mentions[0].noun or parsed.mentions[0].phrase.text}]"
    return sentence
