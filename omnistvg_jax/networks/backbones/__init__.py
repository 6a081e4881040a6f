"""Image, video and text encoders that take pretrained weights."""
