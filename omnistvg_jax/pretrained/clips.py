"""CLIP's image embedding of the middle frame of each clip of a video."""

import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from omnistvg_jax.core import limits
from omnistvg_jax.core.arrays import stack
from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.networks.backbones import clip
from omnistvg_jax.pretrained import hub, layouts

_BATCH = 8


def count_clips(video: Video, clip_seconds: float) -> int:
    return max(int(np.ceil(video.duration / clip_seconds - 0.01)), 1)


class ClipEncoder:
    def __init__(self, source: str) -> None:
        config = hub.read_config(source, "clip")
        self._side: int = config.vision_config.image_size
        self.width: int = config.projection_dim
        module = clip.ClipImageEncoder(hub.vision_tower(config), config.projection_dim)
        pixels = np.zeros((1, self._side, self._side, 3), np.uint8)
        self.encode = hub.load(module, source, layouts.CLIP, pixels)

    def __call__(
        self, video: Video, clip_seconds: float, most: int = limits.FRAMES
    ) -> sampling.SampledFrames:
        """Keeps float16 [width] for each clip. Past `most` of them, they are made longer."""

        def choose(video: Video) -> np.ndarray:
            seconds = max(clip_seconds, video.duration / most)
            return sampling.clip_center_frames(video, count_clips(video, seconds), seconds)

        return sampling.sample(video, choose, self._features)

    def _features(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        while group := list(map(self.square, itertools.islice(frames, _BATCH))):
            yield from np.asarray(self.encode(stack(group, _BATCH)), np.float16)[: len(group)]

    def square(self, frame: np.ndarray) -> np.ndarray:
        """Takes the centre square, as CLIP's own preprocessing does."""
        return np.asarray(ImageOps.fit(Image.fromarray(frame), (self._side, self._side)))
