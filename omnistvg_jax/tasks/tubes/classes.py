"""What the class head names: a word's position in the sentence, or a category (Table 6)."""

import collections
import string
from collections.abc import Sequence

from omnistvg_jax.errors import UserError
from omnistvg_jax.splits import Summary


def bare_words(caption: str) -> list[str]:
    return [word.strip(string.punctuation) for word in caption.split()]


class Positions:
    """Class n is the sentence's word n, counted from 0."""

    def __init__(self, count: int, base: int) -> None:
        self.count, self._base = count, base

    def of_objects(self, summary: Summary) -> list[int]:
        return [position - self._base for position in summary["positions"]]

    def word(self, index: int, caption: str) -> int | None:
        """Returns the word, counted from 0, that names the class, if the sentence has one."""
        return index if index < len(caption.split()) else None

    def category(self, index: int) -> str | None:
        return None


class Categories:
    """Class n is the nth category. It is in a sentence that has a word used for it in training."""

    def __init__(self, words: dict[str, list[str]]) -> None:
        self.count, self._words, self._names = len(words), words, list(words)

    def of_objects(self, summary: Summary) -> list[int]:
        return [self._names.index(name) for name in summary["categories"] if name in self._words]

    def word(self, index: int, caption: str) -> int | None:
        known = self._words[self._names[index]]
        return next(
            (n for n, word in enumerate(bare_words(caption.lower())) if word in known), None
        )

    def category(self, index: int) -> str | None:
        return self._names[index]


Classes = Positions | Categories


def fit_categories(summaries: Sequence[Summary], base: int) -> dict[str, list[str]]:
    """Returns the words that stand for each category."""
    words: dict[str, set[str]] = collections.defaultdict(set)
    for summary in summaries:
        caption = bare_words(summary["caption"].lower())
        for position, category in zip(summary["positions"], summary["categories"], strict=True):
            if category is None:
                raise UserError(
                    f"model.classes=category needs a 'category' on every object, but video "
                    f"{summary['key']!r} has an object without one."
                )
            words[category].update([category.lower(), *caption[position - base :][:1]])
    return {category: sorted(words[category]) for category in sorted(words)}


def check_inherited(
    needed: dict[str, list[str]] | None, known: dict[str, list[str]] | None
) -> None:
    """Refuses to fine-tune a class head on classes that it does not have."""
    if (needed is None) != (known is None):
        raise UserError("config.model.classes must be the same as in the run in init_from.")
    if needed and known and (new := needed.keys() - known.keys()):
        raise UserError(f"The run in init_from has no class for the category {min(new)!r}.")
