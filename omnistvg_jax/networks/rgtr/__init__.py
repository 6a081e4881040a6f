"""RGTR, which finds the moments that a sentence describes."""
