"""Folders of lossless frames with moving squares, and an engine that gives chosen tubes."""

import numpy as np
from PIL import Image

from omnistvg_jax import Grounder
from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media import sampling
from omnistvg_jax.models.engine import Engine

RED, BLUE, BLACK = (220, 30, 30), (30, 30, 220), (0, 0, 0)
FRAMES = 40


def red_box(frame):
    return np.array([4 + 2 * frame, 8, 20 + 2 * frame, 24])


def blue_box(frame):
    return np.array([100 - 2 * frame, 36, 124 - 2 * frame, 56])


def film(folder, hidden=(), cut=FRAMES, frames=FRAMES):
    """128 x 64. A black bar hides the red square, and the last pixels' grey is 60 + 4 * frame."""
    folder.mkdir(parents=True)
    for frame in range(frames):
        rgb = np.full((64, 128, 3), 200 if frame < cut else 130, np.uint8)
        for (x1, y1, x2, y2), colour in (red_box(frame), RED), (blue_box(frame), BLUE):
            rgb[y1:y2, x1:x2] = colour
        if frame in hidden:
            rgb[6:26] = BLACK
        rgb[-3:, -3:] = 60 + 4 * frame
        Image.fromarray(rgb).save(folder / f"{frame:05}.png")
    return folder


def tube(box, start=0, end=FRAMES, position=1):
    """The boxes are too loose by a few pixels, as a detector's are."""
    xyxy = np.array([box(frame) + np.array([-2.0, -2, 2, 2]) for frame in range(start, end)])
    return Tube(position, start, xyxy, phrase=f"word {position}", score=0.8)


def occurrence(*tubes, score=0.8, open_ends=(False, False)):
    start, end = min(tube.start for tube in tubes), max(tube.end for tube in tubes)
    return FrameOccurrence(start, end, score, tubes, open_ends=open_ends)


class Given(Engine):
    NAME = "Given."

    def __init__(self, *occurrences):
        self.occurrences = occurrences

    def identity(self):
        return None

    def check_sentence(self, sentence, options):
        pass

    def encode_video(self, video, max_frames):
        return sampling.sample(video, lambda video: np.arange(2, video.num_frames, 5))

    def predict(self, encoded, sentence, options):
        return Grounding(sentence).with_occurrences(self.occurrences)


def ground(video, *occurrences, **options):
    grounder = Grounder(Runner(Given(*occurrences)))
    return grounder.ground(video, "a dog and a cat", **{"masks": True} | options)


def boxes_of(box, frames):
    return np.array([box(frame) for frame in frames])
