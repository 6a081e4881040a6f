"""Runs an engine on a video file, for `ground`, `search` and the app alike."""

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding
from omnistvg_jax.language import phrases
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video, video_fingerprint
from omnistvg_jax.models.engine import DecodeOptions, Engine

TimeRange = tuple[float | None, float | None]  # The seconds at which to start and to stop looking.
# A stage after decoding, such as a tracker or a verifier, that refines any engine's prediction.
# The prediction's frame numbers are those of the video that the stage is given. Results are made
# from its `occurrences`, so a stage returns `prediction.with_occurrences(...)`.
Refiner = Callable[[Video, Grounding], Grounding]


@dataclasses.dataclass
class Runner:
    engine: Engine
    options: DecodeOptions = dataclasses.field(default_factory=DecodeOptions)
    refiners: Sequence[Refiner] = ()
    _last_video: tuple[object, Video, range, SampledFrames] | None = None

    def identity(self) -> object:
        """Returns JSON that differs between two runners whose predictions may differ."""
        return [self.engine.identity(), vars(self.options), list(map(repr, self.refiners))]

    def on_video(
        self, path: pathlib.Path, sentence: str, between: TimeRange = (None, None), **reading: Any
    ) -> tuple[Video, Grounding]:
        """Takes `Video.open`'s options. The next sentence reuses the video's encoding."""
        with error_context(str(path)):
            phrases.check_sentence(sentence)
            self.engine.check_sentence(sentence, self.options)
        source = path.absolute(), video_fingerprint(path), between, reading
        if self._last_video is None or self._last_video[0] != source:
            self._last_video = None  # Frees the previous encoding's temporary files first.
            video = Video.open(path.absolute(), **reading)
            part = video.frames_between(*between)
            encoded = self.engine.encode_video(video.part(part), limits.FRAMES)
            self._last_video = source, video, part, encoded
        _, video, part, encoded = self._last_video
        return self.on_encoded(video, part, encoded, sentence)

    def on_encoded(
        self, video: Video, part: range, encoded: SampledFrames, sentence: str
    ) -> tuple[Video, Grounding]:
        """Takes the engine's encoding of a part of a video. The result is in the whole's frames."""
        prediction = self.engine.predict(encoded, sentence, self.options)
        sampled = tuple(np.unique(encoded.frame_ids).tolist())
        prediction = dataclasses.replace(prediction, sampled=sampled)
        if not prediction.occurrences and prediction.end > prediction.start:
            prediction = prediction.with_occurrences([_only_occurrence(prediction)])
        for refine in self.refiners:
            prediction = refine(encoded.video, prediction)

        if not encoded.video.is_part:
            return encoded.video, with_video_metadata(prediction, encoded.video)
        moments = prediction.moments + np.array([1, 1, 0]) * video.times[part.start]
        prediction = prediction.shifted(frames=part.start)
        prediction = dataclasses.replace(prediction, moments=moments, part=part)
        return video, with_video_metadata(prediction, video)


def _only_occurrence(prediction: Grounding) -> FrameOccurrence:
    """Completes the prediction of a model that gives just one span, and may give no phrases."""
    words = dict(enumerate(split_words(prediction.caption)))
    tubes = tuple(
        dataclasses.replace(tube, phrase=tube.phrase or words.get(tube.position_id))
        for tube in prediction.tubes
    )
    score = max((tube.score or 0 for tube in tubes), default=0)
    return FrameOccurrence(prediction.start, prediction.end, score, tubes)


def with_video_metadata(prediction: Grounding, video: Video) -> Grounding:
    """Adds the frame size, and gives every span both its frames and its seconds."""

    def in_frames(moment: np.ndarray) -> FrameOccurrence:
        start, last = video.frame_at(moment[:2] - [0, 1e-3]).tolist()
        return FrameOccurrence(start, max(start, last) + 1, float(moment[2]))

    def seconds(span: Grounding | FrameOccurrence) -> tuple[float, float]:
        return float(video.times[span.start]), float(video.times[span.end])

    if len(prediction.moments):
        prediction = prediction.with_occurrences(map(in_frames, prediction.moments))
    occurrences = (dataclasses.replace(o, seconds=seconds(o)) for o in prediction.occurrences)
    return dataclasses.replace(
        prediction,
        seconds=seconds(prediction),
        occurrences=tuple(occurrences),
        fps=video.fps,
        width=video.width,
        height=video.height,
        num_frames=video.num_frames,
    )
