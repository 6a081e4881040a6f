"""Colour histograms, a cheap way to tell objects of one kind apart."""

import numpy as np

_LEVELS = 6
BINS = _LEVELS**3


def histogram(pixels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Maps uint8 RGB [N, 3] to a unit vector. Dot products are Bhattacharyya coefficients.

    Each pixel is shared among the eight nearest bins, so that a change of light counts little.
    """
    places = pixels[..., None] * np.float32((_LEVELS - 1) / 255)
    red, green, blue = (1 - np.abs(places - np.arange(_LEVELS))).clip(0).swapaxes(0, 1)
    red = red if weights is None else red * weights[:, None]
    counts = (red.T @ (green[:, :, None] * blue[:, None]).reshape(-1, _LEVELS**2)).ravel()
    return np.sqrt(counts / max(counts.sum(), 1e-9))
