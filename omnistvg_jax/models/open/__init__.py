"""`:open`, the OmniTube that starts as the zero-shot engine and learns to correct it."""
