"""RGTR as a `Model`."""
