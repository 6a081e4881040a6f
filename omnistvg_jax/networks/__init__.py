"""The Flax modules of all models, and their losses."""
