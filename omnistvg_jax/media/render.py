"""Draws a result on its video: boxes and labels, the sentence in their colours, and a timeline."""

import collections
import itertools
import pathlib
from collections.abc import Iterable, Iterator
from typing import IO

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language.words import bare_words
from omnistvg_jax.media import mp4
from omnistvg_jax.media.video import Video

_SIDES = 480, 960  # The longer side of the picture is brought within these.
_MARGIN, _LINE, _MOST_LINES, _BAR = 10, 24, 4, 10
_PANEL = 24, 24, 28


def word_colours(positions: Iterable[int]) -> dict[int, str]:
    """Returns colours that both CSS and Pillow read, with neighbours far apart in hue."""
    named = sorted(set(positions))
    return {position: f"hsl({(25 + 137 * n) % 360}, 90%, 62%)" for n, position in enumerate(named)}


def write(target: IO[bytes], video: Video, grounding: Grounding, frames: range) -> None:
    times = video.times[frames.start :] - video.times[frames.start]
    mp4.write(target, Painter(video, grounding).frames(frames), video.fps, times=times)


class Painter:
    def __init__(self, video: Video, grounding: Grounding) -> None:
        self._video, self._grounding = video, grounding
        longer = max(video.width, video.height)
        scale = float(np.clip(longer, *_SIDES)) / longer
        self._size = [2 * max(round(side * scale / 2), 1) for side in (video.width, video.height)]
        self._width = max(self._size[0], _SIDES[0] // 2)
        face = pathlib.Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
        self._font, self._small = ImageFont.truetype(face, 17), ImageFont.truetype(face, 13)
        self._colours = word_colours(tube.position_id for tube in grounding.tubes)
        self._labels = list(self._name_tubes())
        self._background = self._draw_panel()

    def frames(self, frames: range) -> Iterator[np.ndarray]:
        decoded = self._video.frames(frames, self._size[::-1])
        for index, rgb in zip(frames, decoded, strict=False):
            picture, canvas = Image.fromarray(rgb), self._background.copy()
            self._draw_boxes(ImageDraw.Draw(picture), index)
            canvas.paste(picture, ((self._width - picture.width) // 2, 0))
            x, top = self._x(index), self._size[1] + _MARGIN
            ImageDraw.Draw(canvas).rectangle((x - 1, top - 3, x + 1, top + _BAR + 3), "white")
            yield np.asarray(canvas)

    def _name_tubes(self) -> Iterator[str]:
        words, tubes = bare_words(self._grounding.caption), self._grounding.tubes
        totals = collections.Counter(tube.position_id for tube in tubes)
        for position, own in itertools.groupby(tubes, lambda tube: tube.position_id):
            word = words[position][:30]
            several = totals[position] > 1
            yield from (f"{word} {n}" if several else word for n, _ in enumerate(own, 1))

    def _x(self, frame: int) -> float:
        share = self._video.times[min(frame, self._video.num_frames)] / self._video.duration
        return _MARGIN + share * (self._width - 2 * _MARGIN)

    def _draw_panel(self) -> Image.Image:
        placed, x, line = [], 0.0, 0
        for position, word in enumerate(self._grounding.caption.split()):
            if x and x + self._font.getlength(word) > self._width - 3 * _MARGIN:
                if line == _MOST_LINES - 1:
                    placed.append((x, line, "…", "white"))
                    break
                x, line = 0, line + 1
            placed.append((x, line, word, self._colours.get(position, "white")))
            x += self._font.getlength(word + " ")
        top = self._size[1] + _MARGIN
        text_top = top + _BAR + _MARGIN
        canvas = Image.new("RGB", (self._width, text_top + (line + 1) * _LINE + 6), _PANEL)
        pen, grounding = ImageDraw.Draw(canvas), self._grounding
        pen.rectangle((self._x(0), top, self._width - _MARGIN, top + _BAR), "#444")
        if grounding.end > grounding.start:
            pen.rectangle(
                (self._x(grounding.start), top, self._x(grounding.end), top + _BAR), "#3b82f6"
            )
        for x, line, word, colour in placed:
            pen.text((_MARGIN + x, text_top + line * _LINE), word, colour, self._font)
        return canvas

    def _draw_boxes(self, pen: ImageDraw.ImageDraw, frame: int) -> None:
        scale = np.tile(np.divide(self._size, (self._grounding.width, self._grounding.height)), 2)
        for tube, label in zip(self._grounding.tubes, self._labels, strict=True):
            if tube.start <= frame < tube.end:
                box = tube.boxes_xyxy[frame - tube.start] * scale
                colour = self._colours[tube.position_id]
                pen.rectangle(box.tolist(), outline=colour, width=3)
                length = self._small.getlength(label) + 6
                x, y = min(box[0], self._size[0] - length), max(box[1] - 17, 0)
                pen.rectangle((x, y, x + length, y + 17), colour)
                pen.text((x + 3, y + 1), label, "black", self._small)
