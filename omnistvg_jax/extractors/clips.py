"""CLIP's image embedding of the middle frame of each clip of a video."""

import itertools

import numpy as np
from PIL import Image, ImageOps

from omnistvg_jax.backbones import clip
from omnistvg_jax.extractors import hub
from omnistvg_jax.media.video import Video
from omnistvg_jax.structs import stack
from omnistvg_jax.weights import layouts

_BATCH = 8


def count(video: Video, clip_seconds: float) -> int:
    return max(int(np.ceil(video.duration / clip_seconds - 0.01)), 1)


class ClipEncoder:
    def __init__(self, source: str) -> None:
        config = hub.read_config(source, "clip")
        self._side: int = config.vision_config.image_size
        self.width: int = config.projection_dim
        module = clip.ImageEncoder(hub.vision_tower(config), config.projection_dim)
        pixels = np.zeros((1, self._side, self._side, 3), np.uint8)
        self.encode = hub.load(module, source, layouts.CLIP, pixels)

    def __call__(self, video: Video, clip_seconds: float) -> np.ndarray:
        """Returns float16 [clips, width]."""
        return video.settled(lambda: self._features(video, clip_seconds))

    def _features(self, video: Video, clip_seconds: float) -> np.ndarray:
        middles = np.arange(count(video, clip_seconds)) + 0.5
        frame_ids, repeats = np.unique(video.frame_at(middles * clip_seconds), return_inverse=True)
        squares, features = map(self.square, video.frames(frame_ids)), []
        while group := list(itertools.islice(squares, _BATCH)):
            features.append(np.asarray(self.encode(stack(group, _BATCH)))[: len(group)])
        return np.concatenate(features)[repeats].astype(np.float16)

    def square(self, frame: np.ndarray) -> np.ndarray:
        """Takes the centre square, as CLIP's own preprocessing does."""
        return np.asarray(ImageOps.fit(Image.fromarray(frame), (self._side, self._side)))
