"""Flax modules with no hidden state, and their losses."""
