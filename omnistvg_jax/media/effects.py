"""Makes videos from tubes: with trails, cropped around one object, or with regions blurred."""

import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from omnistvg_jax.core import outputs, progress
from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.media import mp4, origins, render
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import boxes, linking

_TRAIL_SECONDS = 10.0
_CROP_SCALE = 1.3  # The crop's size, in that of the object at its largest.
_CROP_SMOOTHING_SECONDS = 0.3
_BLUR_CELLS = 4  # A blurred region keeps this many colours along its longer side.
_CRF = 20


def write(path: pathlib.Path, video: Video, frames: range, pictures: Iterable[np.ndarray]) -> None:
    """Writes a silent mp4 of one picture for each of those frames. An odd last row is dropped."""
    times = video.times[frames.start : frames.stop + 1] - video.times[frames.start]
    shown = progress.bar(pictures, "Drawing", total=len(frames), leave=False, unit="frame")
    with outputs.writing(path) as partial, partial.open("wb") as file:
        mp4.write(file, map(_even, shown), video.fps, _CRF, times, (), origins.comment(video.path))


def _even(rgb: np.ndarray) -> np.ndarray:
    height, width = (max(side - side % 2, 2) for side in rgb.shape[:2])
    return np.pad(rgb, [(0, 1), (0, 1), (0, 0)], "edge")[:height, :width]


def _images(video: Video, frames: range) -> Iterator[tuple[int, Image.Image]]:
    return zip(frames, map(Image.fromarray, video.frames(frames, as_played=True)), strict=True)


def with_trails(video: Video, frames: range, tubes: Sequence[Tube]) -> Iterator[np.ndarray]:
    """Draws each object's box and number, and the path of its box's foot in the last seconds."""
    width = max(round(max(video.width, video.height) / 320), 1)
    font = render.font(max(7 * width, 12))
    for frame, image in _images(video, frames):
        pen, first = ImageDraw.Draw(image), int(video.frame_at(video.times[frame] - _TRAIL_SECONDS))
        for tube in (tube for tube in tubes if tube.start <= frame and first < tube.end):
            colour, past = (
                render.colour(tube.number or 0),
                tube.boxes_at(np.arange(first, frame + 1)),
            )
            feet = [((x1 + x2) / 2, y2) for x1, _, x2, y2 in past[past.any(1)].tolist()]
            pen.line(feet, colour, width, "curve")
            if tube.shows(frame):
                x1, y1, x2, y2 = past[-1].tolist()
                pen.rectangle((x1, y1, x2, y2), outline=colour, width=width)
                place = x1, max(y1 - font.size - 2, 0)
                pen.text(place, str(tube.number), colour, font, stroke_width=1, stroke_fill="black")
        yield np.asarray(image)


def following(video: Video, frames: range, tubes: Sequence[Tube]) -> Iterator[np.ndarray]:
    """Crops to a window of one size, which moves smoothly and always holds the object's box.

    The tubes are those of one object. Where it is hidden, the window moves on to where it returns.
    """
    numbers = np.concatenate([tube.start + np.flatnonzero(tube.present) for tube in tubes])
    shown, rows = np.unique(numbers, return_index=True)
    seen = np.vstack([tube.boxes_xyxy[tube.present] for tube in tubes])[rows]
    xyxy = linking.interpolate(shown, seen, frames.start, frames.stop)
    centres, sizes = np.split(boxes.to_cxcywh(xyxy), 2, axis=1)
    whole = np.array([video.width, video.height])
    size = np.ceil(_CROP_SCALE * sizes.max(0)).clip(2).clip(max=whole).astype(int)
    sigma = _CROP_SMOOTHING_SECONDS * video.fps
    corners = ndimage.gaussian_filter1d(centres, sigma, axis=0, mode="nearest") - size / 2
    corners = corners.clip(xyxy[:, 2:] - size, xyxy[:, :2]).clip(0, whole - size).round()
    for (_, image), corner in zip(_images(video, frames), corners, strict=True):
        yield np.asarray(image.crop((*corner, *(corner + size))))


def blurred(
    video: Video, frames: range, regions: Callable[[int], np.ndarray]
) -> Iterator[np.ndarray]:
    """Replaces each of a frame's xyxy regions with a few of its mean colours, smoothly joined."""
    for frame, image in _images(video, frames):
        xyxy = regions(frame).clip(0, image.size * 2)
        xyxy = np.hstack([np.floor(xyxy[:, :2]), np.ceil(xyxy[:, 2:])]).astype(int)
        for x1, y1, x2, y2 in np.unique(xyxy, axis=0).tolist():
            if min(width := x2 - x1, height := y2 - y1) > 0:
                scale = _BLUR_CELLS / max(width, height)
                cells = max(round(width * scale), 1), max(round(height * scale), 1)
                coarse = image.resize(cells, Image.Resampling.BOX, (x1, y1, x2, y2))
                image.paste(coarse.resize((width, height), Image.Resampling.BILINEAR), (x1, y1))
        yield np.asarray(image)
