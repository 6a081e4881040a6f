"""Makes a small copy of a video to embed in a page, for `player.js`."""

import base64
import io
from typing import Any

from omnistvg_jax.media import mp4, sampling
from omnistvg_jax.media.video import Video

# These limits keep a page small enough to send.
_MAX_SIDE = 480
_MAX_FPS = 30
_MAX_FRAMES = 360
_MAX_BYTES = 1_200_000


def embed(video: Video, source_fps: float) -> dict[str, Any]:
    """Returns the clip as JSON. Its "frames" are the numbers that its frames have in `video`.

    The player divides those numbers by `source_fps` to show the time.
    """
    scale = min(_MAX_SIDE / max(video.width, video.height), 1)
    size = [2 * max(round(side * scale / 2), 1) for side in (video.height, video.width)]
    sampled = sampling.sample(video, sampling.uniform_sampler(_MAX_FPS, _MAX_FRAMES), size=size)
    fps = len(sampled.frame_ids) / sampled.video.num_frames * sampled.video.fps
    for crf in (26, 34, 42, 50):
        mp4.write(file := io.BytesIO(), sampled.per_frame.read(), fps, crf)
        if len(file.getvalue()) <= _MAX_BYTES:
            break
    return {
        "mp4": base64.b64encode(file.getvalue()).decode(),
        "fps": fps,
        "size": size[::-1],
        "frames": sampled.frame_ids.tolist(),
        "source_fps": source_fps,
    }
