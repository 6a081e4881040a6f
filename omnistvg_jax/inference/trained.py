"""Inference with a trained model, for validation, evaluation and `ground` alike."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from omnistvg_jax.core import progress
from omnistvg_jax.core.arrays import Params, checksum
from omnistvg_jax.core.batching import Tagged
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.models.engine import DecodeOptions, Engine
from omnistvg_jax.models.preprocessing import Sample
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.splits import Split


@dataclasses.dataclass
class TrainedEngine(Engine):
    model: Model
    params: Params
    forward: Callable[[Params, Iterable[Tagged]], Iterator[Tagged]]  # A `Batcher`.
    # A video longer than the model's limit is run in overlapping "windows", or is sampled at a
    # lower frame rate, "thin".
    long_videos: str = "windows"
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        self.NAME = self.model.NAME

    def identity(self) -> object:
        model, calibration = self.model, self.calibration and vars(self.calibration)
        fields = [dataclasses.asdict(record) for record in (model.config, model.assets)]
        return [type(model).__name__, fields, checksum(self.params), self.long_videos, calibration]

    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        self.model.preprocessor.check_sentence(sentence, options)

    def encode_video(self, video: Video, max_frames: int) -> SampledFrames:
        if self.long_videos == "thin":
            max_frames = self.model.config.data.max_frames
        return self.model.preprocessor.encode_video(video, max_frames)

    def predict(self, encoded: SampledFrames, sentence: str, options: DecodeOptions) -> Grounding:
        sample = self.model.preprocessor.build_query(encoded, sentence, options)
        [(_, prediction)] = self.predict_samples([("", sample)], options)
        return prediction

    def predict_samples(
        self,
        samples: Iterable[tuple[str, Sample]],
        options: DecodeOptions,
        split: Split | None = None,
    ) -> Iterator[tuple[str, Grounding]]:
        """Maps (key, sample) to (key, prediction), in any order.

        Samples that come from a `split` are padded to a few lengths, so that little is compiled.
        """
        windows: dict[str, DiskBackedList[Any]] = collections.defaultdict(DiskBackedList)
        threshold = 0 if options.subject else options.threshold
        inputs = self._window_inputs(samples, split)
        for (key, sample, window, count), outputs in self.forward(self.params, inputs):
            windows[key].append((window, outputs))
            if len(windows[key]) == count:
                decoded = self.model.decode(sample, windows.pop(key).read(), options)
                yield key, self.calibration(decoded, threshold) if self.calibration else decoded

    def _window_inputs(
        self, samples: Iterable[tuple[str, Sample]], split: Split | None
    ) -> Iterator[Tagged]:
        model, sizes, tokens = self.model, [], 0

        def window_length(length: int) -> int:
            return len(range(length)[model.windows(length, self.long_videos)[0]])

        if split:
            lengths = [window_length(summary.length) for summary in split.summaries]
            sizes = buckets.optimal_lengths(lengths, model.config.data.buckets)
            tokens = model.max_tokens(split)
        for key, sample in samples:
            windows, length = (
                model.windows(len(sample), self.long_videos),
                window_length(len(sample)),
            )
            frames = buckets.padded_length(length, sizes) if sizes else buckets.round_up(length)
            for window in progress.without_bar(windows, "Running the model"):
                inputs = model.inputs(sample, window, frames, buckets.round_up(tokens))
                yield (key, sample, window, len(windows)), inputs


def stored_calibration(model: Model, metadata: Mapping[str, Any]) -> Calibration | None:
    """Returns the calibration in a checkpoint's or an export's metadata, if the model uses one."""
    prior, stored = model.calibration(), metadata.get("calibration")
    return Calibration.read(stored, "calibration") if prior and stored else prior
