"""TFDS preparation and Grain loading."""
