"""The one way from a video and a sentence to an answer."""
