"""Evaluation metrics for tubes and moments, in NumPy."""
