"""The training losses. Each term is one float32 value for each video."""
