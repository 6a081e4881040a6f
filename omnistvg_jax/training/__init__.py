"""Trains, evaluates and exports any `Model`. Start reading at `run.py`, then `trainer.py`."""
