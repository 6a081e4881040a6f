"""Stand-ins for the two frozen models, which see patches of the generated videos' colours."""

import zlib

import numpy as np
from scipy import ndimage

from omnistvg_jax.pipelines.synthetic import shapes
from omnistvg_jax.pretrained import detector, hub, scorer

COLOURS = np.array(list(shapes._COLOURS.values()))
PATCHES, WIDTH = 12, 32


def meaning(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=WIDTH - 9) / 5


def tones(pixels):
    """The shares of white, black and dim pixels."""
    low, high = pixels.min(-1), pixels.max(-1)
    return np.array([(low > 200).mean(), (high < 50).mean(), ((high < 135) & (low < 70)).mean()])


class Detector:
    """It knows the colours' names, and nothing of other words but that they differ."""

    def __init__(self, source):
        self.source = source

    def patches(self, frame):
        palette = np.vstack([COLOURS, COLOURS // 2, [shapes._BACKGROUND, [0] * 3, [255] * 3]])
        nearest = np.abs(frame[:, :, None] - palette).sum(-1).argmin(-1)
        keys, cxcywh = np.zeros((PATCHES, WIDTH), "f"), np.full((PATCHES, 4), 0.01, "f")
        masks = (np.isin(nearest, [n, n + len(COLOURS)]) for n in range(len(COLOURS)))
        found = [
            (colour, box)
            for colour, mask in enumerate(masks)
            for box in ndimage.find_objects(ndimage.label(ndimage.binary_opening(mask))[0])
            if min(frame[box].shape[:2]) > 12
        ][:PATCHES]
        for row, (colour, (y, x)) in enumerate(found):
            keys[row, colour], keys[row, 6:9] = 4, 6 * tones(frame[y, x])
            middle, size = (
                [(x.start + x.stop) / 2, (y.start + y.stop) / 2],
                frame[y, x].shape[1::-1],
            )
            cxcywh[row] = np.array([*middle, *size]) / np.tile(frame.shape[1::-1], 2)
        keys[len(found) :, -1] = 1e-3
        return detector.Patches(keys, np.where(np.arange(PATCHES) < len(found), -5, -12.0), cxcywh)

    def queries(self, texts):
        named = [[name in text.split() for name in shapes._COLOURS] for text in texts]
        return np.array(
            [[*n, 0, 0, 0, *meaning(t)] for n, t in zip(named, texts, strict=True)], "f"
        )


class Scorer:
    width = 4

    def __init__(self, source):
        self.source = source

    def embed(self, picture):
        return np.array([*tones(np.asarray(picture)), 0.1], "f")

    def logits(self, embeddings, said):
        return embeddings @ meaning(said)[:4]


def install(patch):
    patch.setattr(detector, "Detector", Detector)
    patch.setattr(scorer, "Scorer", Scorer)
    patch.setattr(hub, "identity", lambda source, dated=True: f"painted {source}")
