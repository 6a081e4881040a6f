"""Checks, converts and prepares data sets. The TFDS builder of each data set is in `data/`."""
