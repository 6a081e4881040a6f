"""Models: each joins a network to its weights, inputs, loss and decoding."""
