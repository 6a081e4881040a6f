"""Pretrained encoders that make features of frames and sentences."""
