"""The features of a video that do not depend on the sentence."""

import collections
import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from omnistvg_jax.core import progress, threads
from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.media import jpeg, sampling, shots
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.timeline import Timeline
from omnistvg_jax.models.zero_shot.tracking import Detections
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.detector import Detector, Patches
from omnistvg_jax.pretrained.scorer import Scorer

_CACHED_CROPS = 4096


@dataclasses.dataclass(frozen=True)
class VideoFeatures(sampling.SampledFrames):
    """Holds the detector's `Patches` in `per_frame`, and computes other features on first use."""

    jpegs: DiskBackedList[bytes]
    breaks: shots.ShotBoundaries
    scorer: Scorer | None
    _crops: dict[tuple[int, int], np.ndarray] = dataclasses.field(default_factory=dict)
    # The detector's outputs and the JPEGs of further frames, and their rows by frame number.
    _extra: DiskBackedList[tuple[Patches, bytes]] = dataclasses.field(
        default_factory=DiskBackedList
    )
    _extra_rows: dict[int, int] = dataclasses.field(default_factory=dict)

    @property
    def all_timesteps(self) -> range:
        return range(len(self.frame_ids))

    @property
    def timesteps_per_second(self) -> float:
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
        starts = np.unique([0, *self.frame_ids.searchsorted(self.breaks.cuts), len(self.frame_ids)])
        return [range(*ends) for ends in itertools.pairwise(starts.tolist())]

    @functools.cached_property
    def camera_shifts(self) -> np.ndarray:
        """[T, 2] the image's translation since the previous timestep, or NaN for a still camera."""
        size = (THRESHOLDS.camera_frame_size,) * 2
        greys = (np.asarray(self._image(n).resize(size).convert("F")) for n in self.all_timesteps)
        shifts = [None, *itertools.starmap(shots.camera_shift, itertools.pairwise(greys))]
        return np.array([(np.nan, np.nan) if shift is None else shift for shift in shifts])

    @functools.cached_property
    def frame_embeddings(self) -> DiskBackedList[np.ndarray]:
        """The scorer's embedding of each sampled frame."""
        assert self.scorer
        timesteps = progress.bar(self.all_timesteps, "Embedding frames", leave=False, unit="frame")
        return DiskBackedList(self.scorer.embed_all(map(self._image, timesteps)))

    def crop_embeddings(self, detections: Detections) -> np.ndarray:
        """Returns [N, D], the scorer's embeddings of the detections' boxes."""
        assert self.scorer
        while len(self._crops) > _CACHED_CROPS:
            del self._crops[next(iter(self._crops))]
        boxes_by_id = dict(zip(detections.ids(), detections.boxes_cxcywh, strict=True))
        new = [key for key in boxes_by_id if key not in self._crops]
        images = (self.crop(key[0], boxes_by_id[key]) for key in new)
        self._crops.update(zip(new, self.scorer.embed_all(images), strict=True))
        return np.stack([self._crops[key] for key in boxes_by_id])

    def detect_in(self, frames: Sequence[int], detector: Detector) -> None:
        """Runs the detector on further frames, which must be in increasing order."""
        new = [frame for frame in frames if frame not in self._extra_rows]
        if not new:
            return
        rgbs = progress.bar(
            self.video.frames(new), "Looking closer", total=len(new), leave=False, unit="frame"
        )
        jpegs = collections.deque[bytes]()
        detections = detector.detect(_keeping_jpegs(rgbs, jpegs.append))
        for frame, patches in zip(new, detections, strict=False):
            self._extra_rows[frame] = len(self._extra)
            self._extra.append((patches, jpegs.popleft()))

    def detections_at(self, frame: int) -> tuple[Patches, Image.Image]:
        """Takes the number of a sampled frame, or of one that `detect_in` was given."""
        if (row := self._extra_rows.get(frame)) is None:
            row = int(self.frame_ids.searchsorted(frame))
            return self.per_frame[row : row + 1][0], self._image(row)
        [(patches, content)] = self._extra[row : row + 1]
        return patches, Image.open(io.BytesIO(content))

    def crop(self, timestep: int, cxcywh: np.ndarray) -> Image.Image:
        """Returns a box of a sampled frame, with a small margin."""
        image, scale = self._image(timestep), np.repeat([1, 1 + 2 * THRESHOLDS.crop_margin], 2)
        xyxy = boxes.to_xyxy(cxcywh * scale).clip(0, 1) * np.tile(image.size, 2)
        return image.crop((*np.floor(xyxy[:2]), *np.ceil(xyxy[2:])))

    def _image(self, timestep: int) -> Image.Image:
        return Image.open(io.BytesIO(self.jpegs[timestep : timestep + 1][0]))


def _to_jpeg(frame: np.ndarray) -> bytes:
    (image := Image.fromarray(frame)).thumbnail((THRESHOLDS.stored_frame_size,) * 2)
    return jpeg.encode(np.asarray(image))


def _keeping_jpegs(
    frames: Iterable[np.ndarray], keep: Callable[[bytes], None]
) -> Iterator[np.ndarray]:
    """Yields the frames, each after passing its JPEG to `keep`."""
    for frame, content in threads.map_ahead(lambda frame: (frame, _to_jpeg(frame)), frames):
        keep(content)
        yield frame


def extract(video: Video, fps: float, detector: Detector, scorer: Scorer | None) -> VideoFeatures:
    """Runs the detector on `fps` frames a second, and keeps those frames for cropping."""
    jpegs: DiskBackedList[bytes] = DiskBackedList()

    def detect(frames: Iterator[np.ndarray]) -> Iterator[Patches]:
        nonlocal jpegs
        jpegs = DiskBackedList()  # Sampling starts again if the timestamps turn out to be wrong.
        return detector.detect(_keeping_jpegs(frames, jpegs.append))

    frame_ids = functools.partial(sampling.shared_frames_at_rate, fps=fps)
    sampled = sampling.sample(video, frame_ids, detect, label="Detecting")
    breaks = shots.find_shot_boundaries(sampled.video)
    return VideoFeatures(sampled.video, sampled.frame_ids, sampled.per_frame, jpegs, breaks, scorer)
