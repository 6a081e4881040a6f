"""Sentences: their words, phrases and tokens."""
