"""Transformer parts that all models share."""
