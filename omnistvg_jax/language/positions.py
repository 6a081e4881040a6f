"""Finds whether labels count a caption's words from 0 or from 1, by where they meet nouns."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import tagger

LabelledCaption = tuple[
    str, Sequence[int]
]  # A caption, and the `position_id` of each of its objects.
_MOST_CAPTIONS = 2000
_NAMES = tagger.Tag.HEAD, tagger.Tag.PRONOUN
_MAJORITY = 0.8  # Of the labels that tell the two apart.
_TELLING = 1 / 3  # The least share of the labels that have to.


@dataclasses.dataclass(frozen=True)
class PositionBaseVotes:
    labels: int = 0
    for_zero: int = 0
    for_one: int = 0

    @classmethod
    def count(cls, records: Sequence[LabelledCaption]) -> Self:
        sample = records[:: max(len(records) // _MOST_CAPTIONS, 1)]
        votes = collections.Counter(vote for record in sample for vote in _votes(*record))
        return cls(votes.total(), votes[0], votes[1])

    @classmethod
    def pooled(cls, each: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(dataclasses.astuple, each), strict=True)))

    @property
    def base(self) -> int | None:
        """None if it is unclear."""
        telling = self.for_zero + self.for_one
        if (
            telling < _TELLING * self.labels
            or max(self.for_zero, self.for_one) < _MAJORITY * telling
        ):
            return None
        return int(self.for_one > self.for_zero)

    def __str__(self) -> str:
        return (
            f"of {self.labels} labels, {self.for_zero} point at a noun only if words count from 0, "
            f"and {self.for_one} only if they count from 1"
        )


def _votes(caption: str, positions: Sequence[int]) -> Iterable[int | None]:
    nouns = {token.position for token in tagger.tag(caption) if token.tag in _NAMES}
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
