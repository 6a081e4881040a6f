"""Clip features for moment retrieval: CLIP's embedding of the middle frame of each clip."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from omnistvg_jax.core import limits
from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.networks.backbones import clip
from omnistvg_jax.pretrained import hub, layouts

_BATCH_SIZE = 8


def count_clips(video: Video, clip_seconds: float) -> int:
    return max(int(np.ceil(video.duration / clip_seconds - 0.01)), 1)


class ClipEncoder:
    def __init__(self, source: str) -> None:
        config = hub.read_config(source, "clip")
        self._size = (config.vision_config.image_size,) * 2
        self.width: int = config.projection_dim
        module = clip.ClipImageEncoder(hub.vision_tower(config), self.width)
        self._tower = hub.Tower(module, source, layouts.CLIP, np.zeros((*self._size, 3), np.uint8))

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
        squares = (np.asarray(ImageOps.fit(Image.fromarray(frame), self._size)) for frame in frames)
        return (row.astype(np.float16) for row in self._tower(squares, _BATCH_SIZE))
