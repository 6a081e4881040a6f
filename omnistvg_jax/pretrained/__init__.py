"""Loads published PyTorch weights into the Flax modules, and wraps the frozen encoders."""
