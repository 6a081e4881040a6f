"""Footage of coloured squares, and a scorer that can index it, for the fakes in `painted.py`."""

import numpy as np

from omnistvg_jax.media import mp4
from omnistvg_jax.pipelines.synthetic import scenes, shapes
from omnistvg_jax.pretrained import scorer
from tests import painted

FPS, SIDE, WIDTH, HEIGHT = 4, 20, 128, 96


class Scorer(painted.Scorer):
    """Scores a picture by how much it has of the colour that a text names."""

    side = 32

    def identity(self):
        return self.source

    def embed(self, image):
        distances = np.abs(np.asarray(image).reshape(-1, 1, 3) - painted.COLOURS).max(-1)
        return np.minimum(100 * (distances < 60).mean(0), 1)

    def embed_all(self, images):
        return (self.embed(image.resize((self.side,) * 2)) for image in images)

    def logits(self, embeddings, text):
        return embeddings @ [4.0 * (name in text.split()) for name in scenes.COLOURS]


def install(patch):
    painted.install(patch)
    patch.setattr(scorer, "Scorer", Scorer)


def picture(**corners):
    """Takes the top left corner of each colour's square."""
    frame = np.full((HEIGHT, WIDTH, 3), shapes._BACKGROUND, np.uint8)
    for colour, (x, y) in corners.items():
        frame[y : y + SIDE, x : x + SIDE] = scenes.COLOURS[colour]
    return frame


def still(seconds, **corners):
    return [picture(**corners)] * (seconds * FPS)


def moving(seconds, colour):
    """The square goes to and fro along the row 40, from the column 8."""
    steps = (abs((n + 20) % 40 - 20) for n in range(seconds * FPS))
    return [picture(**{colour: (8 + 4 * step, 40)}) for step in steps]


def write(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        mp4.write(file, frames, FPS, crf=10)
    return path
