"""Grounds a sentence in a raw video, with a trained model or with none."""
