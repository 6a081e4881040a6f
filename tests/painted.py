"""Fakes of the detector, the scorer and the segmenter, which find patches of plain colours."""

import zlib

import numpy as np
from PIL import Image
from scipy import ndimage

from omnistvg_jax.networks.sam.decoder import Decoded
from omnistvg_jax.pipelines.synthetic import scenes, shapes
from omnistvg_jax.pretrained import detector, hub, scorer, segmenter, verifier

COLOURS = np.array(list(scenes.COLOURS.values()))
PATCHES, WIDTH = 12, 32
PALETTE = np.vstack([COLOURS, COLOURS // 2, [shapes._BACKGROUND, [0] * 3, [255] * 3]])
DISTANCES = np.abs(np.arange(256)[:, None] - PALETTE.T[:, None]).astype(np.int16)  # [3, 256, N]


def random_embedding(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=WIDTH - 9) / 5


def tones(pixels):
    """The fractions of white, black and dim pixels."""
    low, high = np.minimum.reduce(pixels.T.copy()), np.maximum.reduce(pixels.T.copy())
    return np.array([(low > 200).mean(), (high < 50).mean(), ((high < 135) & (low < 70)).mean()])


class Detector:
    """Detects a colour by its name, and gives every other word a random embedding."""

    def __init__(self, source, devices=None):
        self.source = source

    def detect(self, frames):
        return map(self._patches, frames)

    def _patches(self, frame):
        nearest = sum(DISTANCES[n].take(frame[..., n], 0) for n in range(3)).argmin(-1)
        keys, cxcywh = np.zeros((PATCHES, WIDTH), "f"), np.full((PATCHES, 4), 0.01, "f")
        masks = ((nearest == n) | (nearest == n + len(COLOURS)) for n in range(len(COLOURS)))
        found = [
            (colour, box)
            for colour, mask in enumerate(masks)
            if mask.any()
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

    def embed_texts(self, texts):
        named = [[name in text.split() for name in scenes.COLOURS] for text in texts]
        return np.array(
            [[*n, 0, 0, 0, *random_embedding(t)] for n, t in zip(named, texts, strict=True)], "f"
        )


class Scorer:
    width = 4

    def __init__(self, source, devices=None):
        self.source = source

    def embed_all(self, images):
        return (np.array([*tones(np.asarray(image)), 0.1], "f") for image in images)

    def logits(self, embeddings, text):
        return embeddings @ random_embedding(text)[:4]


class Verifier:
    """Says yes if the question names a colour or tone that the image has, or names none."""

    TONES = "white", "black", "dim"

    def __init__(self, source):
        self.source, self.asked = source, []

    def log_odds(self, image, questions):
        self.asked += questions
        pixels = np.asarray(image)
        shown = dict(zip(self.TONES, tones(pixels) > 0.02, strict=True))
        for name, colour in scenes.COLOURS.items():
            shown[name] = (np.abs(pixels - np.array(colour)).max(-1) < 60).mean() > 0.005
        named = [[shown[name] for name in shown if name in text] for text in questions]
        return np.array([4.0 if all(flags) else -4.0 for flags in named])


def install(patch):
    """The engine gets no verifier, unless a test asks for the one named "painted"."""
    patch.setattr(
        verifier, "load", lambda source: Verifier(source) if source == "painted" else None
    )
    patch.setattr(detector, "Detector", Detector)
    patch.setattr(scorer, "Scorer", Scorer)
    patch.setattr(hub, "identity", lambda source, dated=True: f"painted {source}")


class Segmenter:
    """Follows the colour under a prompt. From the frame of a `lost` grey on, it finds nothing."""

    side = 256

    def __init__(self):
        self.encoded, self.batches, self.prompts, self.lost = [], [], 0, None

    def resize(self, rgb):
        return np.asarray(Image.fromarray(rgb).resize((self.side,) * 2, Image.Resampling.NEAREST))

    def encode(self, square):
        self.encoded.append(zlib.crc32(square.tobytes()))
        return square[2::4, 2::4].astype(np.int32)

    def prompt(self, frame, place):
        self.prompts += 1
        x, y = (place.reshape(-1, 2).mean(0) * len(frame)).astype(int).clip(max=len(frame) - 1)
        return self._find(frame, np.asarray(frame)[y, x])

    def track(self, frame, banks):
        self.batches.append(len(banks))
        is_lost = self.lost is not None and abs(frame[-1, -1, 0] - self.lost) < 3
        return [self._find(frame, np.full(3, -999) if is_lost else bank) for bank in banks]

    def _find(self, frame, colour):
        mask = np.abs(np.asarray(frame) - colour).max(-1) < 40
        mask &= mask.mean() < 0.5  # The background is no object.
        return Decoded(np.where(mask, 1, -1).astype("f"), 0.9, 1 if mask.any() else -1), colour


def install_segmenter(patch):
    fake = Segmenter()
    patch.setattr(segmenter, "Segmenter", lambda source, side: fake)
    patch.setattr(hub, "identity", lambda source, dated=True: f"painted {source}")
    return fake
