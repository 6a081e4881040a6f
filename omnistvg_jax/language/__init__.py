"""Tokenizes, tags and parses the English sentences that are grounded."""
