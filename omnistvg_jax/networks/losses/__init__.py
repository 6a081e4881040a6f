"""Training objectives. Each returns one float32 value for each video."""
