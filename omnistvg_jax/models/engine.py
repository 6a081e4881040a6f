"""The interface for inference on raw video. `models/base.py` has the one for training."""

import abc
import dataclasses

from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video


@dataclasses.dataclass(frozen=True)
class DecodeOptions:
    """The user's choices about what a prediction holds."""

    subject: bool = False  # Only the best tube for the sentence's subject, whatever its score.
    threshold: float | None = None  # The probability below which an object is not reported.


class Engine(abc.ABC):
    """Grounds a sentence in a raw video: the zero-shot engine, or a model with its weights."""

    NAME: str

    @abc.abstractmethod
    def identity(self) -> object:
        """Returns JSON that differs between two engines whose predictions may differ."""

    @abc.abstractmethod
    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        """Raises a `UserError` for a sentence that it cannot take, before any frame is read."""

    @abc.abstractmethod
    def encode_video(self, video: Video, max_frames: int) -> SampledFrames:
        """Does all the work that does not depend on the sentence."""

    @abc.abstractmethod
    def predict(self, encoded: SampledFrames, sentence: str, options: DecodeOptions) -> Grounding:
        """Takes what `encode_video` returned. Word positions count from 0."""
