"""Draws a prediction on its video: boxes and masks, the sentence in their colours, a timeline."""

import collections
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
from etils import epy
from PIL import Image, ImageDraw, ImageFont

from omnistvg_jax.core import progress
from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.language.phrases import singular
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media import mp4, origins
from omnistvg_jax.media.video import Video

with epy.lazy_imports():  # Most commands draw nothing.
    import matplotlib
    from matplotlib import ft2font

_SIDE_RANGE = 480, 960  # The frame is scaled so that its longer side is in this range.
_MARGIN, _LINE, _BAR = 10, 24, 10  # Pixels: the margin, a line of text and the timeline's bar.
_MAX_LINES = 4
_MASK_OPACITY = 110  # Of 255.
_BACKGROUND = 24, 24, 28


def _font_file() -> pathlib.Path:
    return pathlib.Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_font_file(), size)


def colour(index: int) -> str:
    """Returns a colour that both CSS and Pillow read, with neighbours far apart in hue."""
    return f"hsl({(25 + 137 * index) % 360}, 90%, 62%)"


def word_colours(positions: Iterable[int]) -> dict[int, str]:
    return {position: colour(n) for n, position in enumerate(sorted(set(positions)))}


def tube_names(caption: str, tubes: Sequence[Tube]) -> list[str]:
    """Returns each tube's word. Tubes that share a word are numbered: "dog 1", "dog 2".

    A tube that has a `number` of its own gets that one.
    """
    words, totals = split_words(caption), collections.Counter(tube.position_id for tube in tubes)
    names, seen = [], collections.Counter[int]()
    for position, number in ((tube.position_id, tube.number) for tube in tubes):
        word = words[position][:30] if 0 <= position < len(words) else "object"
        seen[position] += 1
        numbered = f"{singular(word)} {number or seen[position]}"
        names.append(numbered if totals[position] > 1 else word)
    return names


def write(target: IO[bytes], video: Video, grounding: Grounding, frames: range) -> None:
    times = video.times[frames.start :] - video.times[frames.start]
    painted = progress.without_bar(Painter(video, grounding).frames(frames), "Drawing", len(frames))
    mp4.write(target, painted, video.fps, times=times, comment=origins.comment(video.path))


class Painter:
    """Draws the boxes on each frame, above a panel that holds the timeline and the sentence."""

    def __init__(self, video: Video, grounding: Grounding) -> None:
        self._video, self._grounding = video, grounding
        longer = max(video.width, video.height)
        scale = float(np.clip(longer, *_SIDE_RANGE)) / longer
        self._size = [2 * max(round(side * scale / 2), 1) for side in (video.width, video.height)]
        self._width = max(self._size[0], _SIDE_RANGE[0] // 2)
        self._font, self._small = font(17), font(13)
        self._face = ft2font.FT2Font(str(_font_file()))
        whole = FrameOccurrence(grounding.start, grounding.end, 1, grounding.tubes)
        self._occurrences = grounding.occurrences or (whole,)
        self._tubes = [
            (tube, self._drawable(name, "object"))
            for one in self._occurrences
            for tube, name in zip(one.tubes, tube_names(grounding.caption, one.tubes), strict=True)
        ]
        self._colours = word_colours(tube.position_id for tube, _ in self._tubes)
        self._background = self._draw_panel()

    def frames(self, frames: range) -> Iterator[np.ndarray]:
        decoded = self._video.frames(frames, self._size[::-1], as_played=True)
        for index, rgb in zip(frames, decoded, strict=False):
            picture, canvas = Image.fromarray(rgb), self._background.copy()
            self._draw_masks(picture, index)
            self._draw_boxes(ImageDraw.Draw(picture), index)
            canvas.paste(picture, ((self._width - picture.width) // 2, 0))
            x, top = self._timeline_x(index), self._size[1] + _MARGIN
            ImageDraw.Draw(canvas).rectangle((x - 1, top - 3, x + 1, top + _BAR + 3), "white")
            yield np.asarray(canvas)

    def to_video(self, x: float, y: float) -> list[float]:
        """Maps a pixel of a painted frame to the video's pixels."""
        left, size = (self._width - self._size[0]) // 2, (self._video.width, self._video.height)
        return (np.array([x - left, y]) * size / self._size).tolist()

    def _drawable(self, text: str, otherwise: str) -> str:
        """Returns `text`, or `otherwise` if the font lacks any of its characters."""
        return text if all(self._face.get_char_index(ord(c)) for c in text) else otherwise

    def _timeline_x(self, frame: int) -> float:
        fraction = self._video.times[min(frame, self._video.num_frames)] / self._video.duration
        return _MARGIN + fraction * (self._width - 2 * _MARGIN)

    def _draw_panel(self) -> Image.Image:
        placed, x, line = [], 0.0, 0
        for position, word in enumerate(self._grounding.caption.split()):
            word = self._drawable(word, "…")
            if x and x + self._font.getlength(word) > self._width - 3 * _MARGIN:
                if line == _MAX_LINES - 1:
                    placed.append((x, line, "…", "white"))
                    break
                x, line = 0, line + 1
            placed.append((x, line, word, self._colours.get(position, "white")))
            x += self._font.getlength(word + " ")
        top = self._size[1] + _MARGIN
        text_top = top + _BAR + _MARGIN
        canvas = Image.new("RGB", (self._width, text_top + (line + 1) * _LINE + 6), _BACKGROUND)
        pen = ImageDraw.Draw(canvas)
        pen.rectangle((self._timeline_x(0), top, self._width - _MARGIN, top + _BAR), "#444")
        for rank, one in reversed(list(enumerate(self._occurrences))):
            if one.end > one.start:
                left, right = self._timeline_x(one.start), self._timeline_x(one.end)
                pen.rectangle((left, top, right, top + _BAR), "#3f5f93" if rank else "#3b82f6")
        for x, line, word, colour in placed:
            pen.text((_MARGIN + x, text_top + line * _LINE), word, colour, self._font)
        return canvas

    def _draw_masks(self, picture: Image.Image, frame: int) -> None:
        for tube, _ in self._tubes:
            if (mask := tube.mask_at(frame)) is not None:
                opacity = Image.fromarray(mask * np.uint8(_MASK_OPACITY)).resize(picture.size)
                picture.paste(self._colours[tube.position_id], mask=opacity)

    def _draw_boxes(self, pen: ImageDraw.ImageDraw, frame: int) -> None:
        scale = np.tile(np.divide(self._size, (self._grounding.width, self._grounding.height)), 2)
        for tube, label in self._tubes:
            if tube.shows(frame):
                box = tube.boxes_xyxy[frame - tube.start] * scale
                colour = self._colours[tube.position_id]
                pen.rectangle(box.tolist(), outline=colour, width=3)
                length = self._small.getlength(label) + 6
                x, y = min(box[0], self._size[0] - length), max(box[1] - 17, 0)
                pen.rectangle((x, y, x + length, y + 17), colour)
                pen.text((x + 3, y + 1), label, "black", self._small)
