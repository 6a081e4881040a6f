"""In a checkout, points at the top-level `data/`. A wheel holds those files here instead."""

import pathlib

__path__ = [str(pathlib.Path(__file__).resolve().parents[2] / "data")]
