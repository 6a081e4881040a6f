"""Finds whether a data set's `position_id` counts words from 0 or from 1."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import tagger

LabelledCaption = tuple[
    str, Sequence[int]
]  # A caption, and the `position_id` of each of its objects.
_MAX_CAPTIONS = 2000
_NOUN_TAGS = tagger.Tag.HEAD, tagger.Tag.PRONOUN
_MAJORITY = 0.8  # The fraction of the votes that a base needs.
_MIN_VOTING = 1 / 3  # The fraction of the labels that must vote.


@dataclasses.dataclass(frozen=True)
class PositionBaseVotes:
    """A label votes for a base if it points at a noun with that base only."""

    labels: int = 0
    for_zero: int = 0
    for_one: int = 0

    @classmethod
    def count(cls, records: Sequence[LabelledCaption]) -> Self:
        sample = records[:: max(len(records) // _MAX_CAPTIONS, 1)]
        votes = collections.Counter(vote for record in sample for vote in _votes(*record))
        return cls(votes.total(), votes[0], votes[1])

    @classmethod
    def pooled(cls, each: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(dataclasses.astuple, each), strict=True)))

    @property
    def base(self) -> int | None:
        """The first word's `position_id`, or None if the votes are unclear."""
        votes = self.for_zero + self.for_one
        is_clear = max(self.for_zero, self.for_one) >= _MAJORITY * votes
        if votes < _MIN_VOTING * self.labels or not is_clear:
            return None
        return int(self.for_one > self.for_zero)

    def __str__(self) -> str:
        return (
            f"of {self.labels} labels, {self.for_zero} point at a noun only if words count from 0, "
            f"and {self.for_one} only if they count from 1"
        )


def _votes(caption: str, positions: Sequence[int]) -> Iterable[int | None]:
    nouns = {token.position for token in tagger.tag(caption) if token.tag in _NOUN_TAGS}
    words = range(len(caption.split()))
    for position in set(positions):
        zero, one = ((position - base in words, position - base in nouns) for base in (0, 1))
        yield None if zero == one else int(one > zero)


def check(records: Sequence[LabelledCaption], base: int) -> None:
    """Refuses a base that the labels contradict."""
    if all(list(positions) in ([], [base]) for _, positions in records):
        return  # Data sets that label only the subject give it the first word.
    if (votes := PositionBaseVotes.count(records)).base not in (None, base):
        raise UserError(
            f"data.position_base is {base}, but {votes}. Pass --config.data.position_base="
            f"{1 - base}, or auto."
        )
