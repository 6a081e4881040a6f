"""Draws the app's example video."""

import pathlib

import numpy as np
from PIL import Image, ImageDraw

from omnistvg_jax.media import mp4

SENTENCE = "the red circle that moves"
_FPS = 10


def draw(path: pathlib.Path) -> pathlib.Path:
    """Writes a video in which one of two red circles moves, rests and moves again."""

    def frame(x: float) -> np.ndarray:
        pen = ImageDraw.Draw(picture := Image.new("RGB", (640, 360), "white"))
        pen.rectangle((430, 45, 520, 135), "royalblue")
        for centre in ((200, 90), (x, 270)):
            pen.circle(centre, 45, "red")
        return np.asarray(picture)

    positions = np.interp(range(80), [5, 25, 45, 75], [70, 270, 270, 570])
    with path.open("wb") as file:
        mp4.write(file, map(frame, positions), _FPS)
    return path
