"""Geometry, matching and linking."""
