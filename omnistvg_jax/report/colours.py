"""The colour that a word shares with its boxes."""

from collections.abc import Iterable


def of_words(positions: Iterable[int]) -> dict[int, str]:
    """Returns colours that both CSS and Pillow read, with neighbours far apart in hue."""
    named = sorted(set(positions))
    return {position: f"hsl({(25 + 137 * n) % 360}, 90%, 62%)" for n, position in enumerate(named)}
