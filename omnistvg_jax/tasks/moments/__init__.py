"""The task of finding the moments that a sentence describes, with RGTR."""
