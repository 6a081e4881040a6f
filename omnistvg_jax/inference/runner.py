"""Takes questions to groundings, for evaluation, validation, `ground` and the app alike."""

import collections
import dataclasses
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core import limits, progress
from omnistvg_jax.core.arrays import Params, checksum
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.formats.grounding import Grounding, Occurrence
from omnistvg_jax.inference.batching import Tagged
from omnistvg_jax.language import phrases
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video, video_fingerprint
from omnistvg_jax.models.base import DecodeOptions, Engine, Model, Sample
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.splits import Split

TimeRange = tuple[float | None, float | None]  # The seconds at which to start and to stop looking.
Forward = Callable[[Params, Iterable[Tagged]], Iterator[Tagged]]  # A `Batcher`.


@dataclasses.dataclass
class Runner:
    """A video too long for a model is thinned, or seen in "windows" that overlap by half."""

    engine: Engine
    long_videos: str = "windows"
    forward: Forward | None = None  # For a `Model`, with its `params`.
    params: Params = dataclasses.field(default_factory=dict)
    options: DecodeOptions = dataclasses.field(default_factory=DecodeOptions)
    calibration: Calibration | None = None
    _watched: tuple[object, Video, range, SampledFrames] | None = None

    def identity(self) -> object:
        asked = self.long_videos, vars(self.options), self.calibration and vars(self.calibration)
        return [self.engine.identity(), checksum(self.params), *asked]

    def __call__(
        self, questions: Iterable[tuple[str, Sample]], split: Split | None = None
    ) -> Iterator[tuple[str, Grounding]]:
        """Yields in any order. The `split` that they come from lets them share a few shapes."""
        if self.forward is None or not isinstance(model := self.engine, Model):
            yield from (
                (key, self.engine.decode(question, (), self.options)) for key, question in questions
            )
            return
        seen: dict[str, DiskBackedList[Any]] = collections.defaultdict(DiskBackedList)
        examples = self._examples(model, questions, split)
        for (key, question, part, count), outputs in self.forward(self.params, examples):
            seen[key].append((part, outputs))
            if len(seen[key]) == count:
                found = model.decode(question, seen.pop(key).read(), self.options)
                least = 0 if self.options.subject else self.options.threshold
                yield key, self.calibration(found, least) if self.calibration else found

    def _examples(
        self, model: Model, questions: Iterable[tuple[str, Sample]], split: Split | None
    ) -> Iterator[Tagged]:
        def passes(length: int) -> tuple[list[slice], int]:
            """Also returns the length of the first, to which they are all padded."""
            size, parts = model.window, model.passes(length)
            if self.long_videos == "windows" and length > size:
                starts = *range(0, length - size, -(-size // 2)), length - size
                parts = [slice(start, start + size) for start in starts]
            return parts, len(range(length)[parts[0]])

        sizes, tokens = [], 0
        if split:
            lengths = [passes(summary.length)[1] for summary in split.summaries]
            sizes, tokens = (
                buckets.optimal_lengths(lengths, model.config.data.buckets),
                model.max_tokens(split),
            )
        for key, question in questions:
            parts, length = passes(len(question))
            frames = buckets.padded_length(length, sizes) if sizes else buckets.round_up(length)
            for part in progress.without_bar(parts, "Running the model"):
                inputs = model.inputs(question, part, frames, buckets.round_up(tokens))
                yield (key, question, part, len(parts)), inputs

    def on_video(
        self, path: pathlib.Path, sentence: str, between: TimeRange = (None, None), **reading: Any
    ) -> tuple[Video, Grounding]:
        """Takes `Video.open`'s options. A further sentence reuses what was watched."""
        engine, most = self.engine, limits.FRAMES
        with error_context(str(path)):
            phrases.check_sentence(sentence)
            engine.check_sentence(sentence, self.options)
        if isinstance(engine, Model) and self.long_videos == "thin":
            most = engine.config.data.max_frames
        source = path.absolute(), video_fingerprint(path), between, reading
        if self._watched is None or self._watched[0] != source:
            self._watched = None  # Its disk is given back first.
            part = (video := Video.open(path.absolute(), **reading)).frames_between(*between)
            self._watched = source, video, part, engine.encode_video(video.part(part), most)
        _, video, part, watched = self._watched
        [(_, found)] = self([("", engine.build_query(watched, sentence, self.options))])
        found = dataclasses.replace(found, sampled=tuple(np.unique(watched.frame_ids).tolist()))
        if not watched.video.is_part:
            return watched.video, _placed(found, watched.video)
        moments = found.moments + np.array([1, 1, 0]) * video.times[part.start]
        found = dataclasses.replace(found.shifted(frames=part.start), moments=moments, part=part)
        return video, _placed(found, video)


def _placed(found: Grounding, video: Video) -> Grounding:
    """Adds what only the file can tell: its picture, and the frames and times of the span."""

    def framed(moment: np.ndarray) -> Occurrence:
        start, last = video.frame_at(moment[:2] - [0, 1e-3]).tolist()
        return Occurrence(start, max(start, last) + 1, float(moment[2]))

    def seconds(span: Grounding | Occurrence) -> tuple[float, float]:
        return float(video.times[span.start]), float(video.times[span.end])

    if len(found.moments):
        found = found.with_occurrences(map(framed, found.moments))
    return dataclasses.replace(
        found,
        seconds=seconds(found),
        occurrences=tuple(dataclasses.replace(o, seconds=seconds(o)) for o in found.occurrences),
        fps=video.fps,
        width=video.width,
        height=video.height,
        num_frames=video.num_frames,
    )
