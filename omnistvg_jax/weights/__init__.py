"""Pretrained checkpoints to Flax parameters."""
