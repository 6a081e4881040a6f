"""Follows any model's tubes, or a user's boxes and clicks, through every frame with SAM 2.1."""
