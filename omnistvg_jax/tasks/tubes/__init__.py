"""The task of finding a sentence's span and tubes with OmniTube."""
