"""Finds every event in a folder of footage, and writes the tables, clips and page to review."""
