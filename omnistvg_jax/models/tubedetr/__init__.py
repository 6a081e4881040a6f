"""TubeDETR as a `Model`."""
