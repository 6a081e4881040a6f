"""Clip features for moment retrieval: CLIP's embedding of the middle frame of each clip."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from omnistvg_jax.core import limits, threads
from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.networks.backbones import clip
from omnistvg_jax.pretrained import hub, layouts, model_configs

_MIN_BATCH_SIZE = 8  # An image has so few tokens that a batch is faster on a CPU too.


def count_clips(video: Video, clip_seconds: float) -> int:
    return max(int(np.ceil(video.duration / clip_seconds - 0.01)), 1)


class ClipEncoder:
    def __init__(self, source: str) -> None:
        config = model_configs.read(source, "clip")
        self._size = (config.vision_config.image_size,) * 2
        self.width: int = config.projection_dim
        module = clip.ClipImageEncoder(hub.vision_tower(config), self.width)
        pixels = np.zeros((*self._size, 3), np.uint8)
        self._tower = hub.Tower(module, source, layouts.CLIP, pixels, devices=hub.local_devices())

    def __call__(
        self, video: Video, clip_seconds: float, max_clips: int = limits.FRAMES
    ) -> sampling.SampledFrames:
        """Embeds each clip. If there would be more than `max_clips`, the clips are made longer."""

        def frame_ids(video: Video) -> np.ndarray:
            seconds = max(clip_seconds, video.duration / max_clips)
            return sampling.clip_center_frames(video, count_clips(video, seconds), seconds)

        return sampling.sample(video, frame_ids, self.embed)

    def embed(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields float16 [width] for each frame's centre square, as in CLIP's preprocessing."""
        squares = threads.map_ahead(self._crop, frames)
        rows = self._tower(squares, max(hub.images_per_device(), _MIN_BATCH_SIZE))
        return (row.astype(np.float16) for row in rows)

    def _crop(self, frame: np.ndarray) -> np.ndarray:
        return np.asarray(ImageOps.fit(Image.fromarray(frame), self._size))
