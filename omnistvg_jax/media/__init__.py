"""Reading, sampling, drawing on and writing video."""
