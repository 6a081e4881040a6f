"""All that is computed once for a video, whatever is asked of it."""

import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image

from omnistvg_jax.core import progress
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.media import jpeg, sampling, shots
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.zero_shot.timeline import Timeline
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.detector import Detector, Patches
from omnistvg_jax.pretrained.scorer import Scorer

_KEPT_SIDE = 1280
_CAMERA_SIDE = 128
_MARGIN = 0.05  # Of a box's size, on each side of its crop.
_REMEMBERED_CROPS = 4096


@dataclasses.dataclass(frozen=True)
class VideoFeatures(sampling.SampledFrames):
    """Its samples are `Patches`. What only some sentences need waits for the first of them."""

    jpegs: DiskBackedList[bytes]
    breaks: shots.ShotBoundaries
    scorer: Scorer | None
    _crops: dict[tuple[int, bytes], np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def whole(self) -> range:
        return range(len(self.frame_ids))

    @property
    def rate(self) -> float:
        """Samples a second."""
        return len(self.frame_ids) / self.video.duration

    @property
    def timeline(self) -> Timeline:
        video = self.video
        return Timeline(self.frame_ids, video.num_frames, (video.width, video.height), self.breaks)

    @functools.cached_property
    def seconds(self) -> np.ndarray:
        return self.video.times[self.frame_ids]

    @functools.cached_property
    def shots(self) -> list[range]:
        firsts = np.unique([0, *self.frame_ids.searchsorted(self.breaks.cuts), len(self.frame_ids)])
        return [range(*ends) for ends in itertools.pairwise(firsts.tolist())]

    @functools.cached_property
    def camera(self) -> np.ndarray:
        """[T, 2] how far the picture has slid since the sample before; NaN for a still camera."""
        pictures = map(self._picture, range(len(self.jpegs)))
        greys = (np.asarray(p.resize((_CAMERA_SIDE,) * 2).convert("F")) for p in pictures)
        slid = [None, *itertools.starmap(shots.camera_shift, itertools.pairwise(greys))]
        return np.array([(np.nan, np.nan) if step is None else step for step in slid])

    @functools.cached_property
    def embeddings(self) -> DiskBackedList[np.ndarray]:
        """The scorer's, of each whole sample."""
        assert self.scorer
        samples = progress.bar(range(len(self.jpegs)), "Looking", leave=False, unit="frame")
        return DiskBackedList(map(self.scorer.embed, map(self._picture, samples)))

    def crop(self, sample: int, cxcywh: np.ndarray) -> np.ndarray:
        """Returns the scorer's embedding of a box."""
        assert self.scorer
        if (key := (sample, cxcywh.tobytes())) not in self._crops:
            if len(self._crops) == _REMEMBERED_CROPS:
                del self._crops[next(iter(self._crops))]
            picture, wider = self._picture(sample), cxcywh * np.repeat([1, 1 + 2 * _MARGIN], 2)
            xyxy = boxes.to_xyxy(wider).clip(0, 1) * np.tile(picture.size, 2)
            corners = *np.floor(xyxy[:2]), *np.ceil(xyxy[2:])
            self._crops[key] = self.scorer.embed(picture.crop(corners))
        return self._crops[key]

    def _picture(self, sample: int) -> Image.Image:
        return Image.open(io.BytesIO(self.jpegs[sample : sample + 1][0]))


def watch(video: Video, fps: float, detector: Detector, scorer: Scorer | None) -> VideoFeatures:
    jpegs: DiskBackedList[bytes] = DiskBackedList()
    choose = functools.partial(sampling.frames_at_rate, fps=fps)

    def detect(frames: Iterator[np.ndarray]) -> Iterator[Patches]:
        nonlocal jpegs
        jpegs = DiskBackedList()
        for frame in frames:
            (picture := Image.fromarray(frame)).thumbnail((_KEPT_SIDE, _KEPT_SIDE))
            jpegs.append(jpeg.encode(np.asarray(picture)))
            yield detector.patches(frame)

    seen = sampling.sample(video, choose, detect, label="Detecting")
    breaks = shots.find_shot_boundaries(seen.video)
    return VideoFeatures(seen.video, seen.frame_ids, seen.samples, jpegs, breaks, scorer)
