"""Turns a raw video and a sentence into a sample like those of a model's prepared data."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

from omnistvg_jax.core.recipe import VideoDataConfig
from omnistvg_jax.language import phrases
from omnistvg_jax.media import sampling
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.pipelines.records import TubeSample

# One video and one sentence, without labels: a `TubeSample`, a `MomentSample` or `Candidates`. Its
# `len` is the number of its sampled frames or clips.
Sample = Any


class Preprocessor(abc.ABC):
    @abc.abstractmethod
    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        """Raises a `UserError` for a sentence that the model cannot take."""

    @abc.abstractmethod
    def encode_video(self, video: Video, max_frames: int) -> SampledFrames:
        """Does the work that all sentences about this video share."""

    @abc.abstractmethod
    def build_query(self, encoded: SampledFrames, sentence: str, options: DecodeOptions) -> Sample:
        """Pairs what `encode_video` returned with one sentence."""


@dataclasses.dataclass(frozen=True)
class FramePreprocessor(Preprocessor):
    """Samples frames at `data.fps`, and compresses them as prepared data does.

    The model then sees the same pixels in `ground` as in training and in `eval`.
    """

    data: VideoDataConfig
    check_caption: Callable[[str], object] = len

    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        self.check_caption(phrases.strip_brackets(sentence))

    def encode_video(self, video: Video, max_frames: int) -> SampledFrames:
        data = self.data
        return sampling.sample_jpegs(video, rate=data.fps, most=max_frames, size=data.canvas)

    def build_query(self, encoded: SampledFrames, sentence: str, options: DecodeOptions) -> Sample:
        video, caption = encoded.video, phrases.strip_brackets(sentence)
        metadata = video.num_frames, video.fps, video.width, video.height
        return TubeSample(caption, encoded.per_frame, encoded.frame_ids, *metadata)
